"""One run of mean estimation, or many."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._colme import online
from jaxstruct._colme.populations import Population, one_population
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.results import Run
from jaxstruct._colme.run import Request, run_once, true_means
from jaxstruct._core import checks, limits, random
from jaxstruct._core.batch import (
    Work,
    check_results,
    runs_together,
    seeded,
    size_in_bytes,
)
from jaxstruct._core.checkpoints import Checkpoints, checkpoint_times
from jaxstruct._core.lanes import lanewise, not_differentiable
from jaxstruct._core.status import raise_for

Job = tuple[Array, Population, Algorithm, Request]
EPSILONS = (0.1, 0.01)


def simulate(
    key: Array,
    population: Population,
    algorithm: Algorithm,
    horizon: float,
    *,
    epsilons: Any = EPSILONS,
    checkpoints: Checkpoints = 100,
    class_time: bool = False,
) -> Run:
    """Run `algorithm` on `population` for `horizon` steps.

    A key gives the same means and samples for every algorithm. `jax.jit` and `jax.vmap` work over
    the key, the population and the algorithm. Memory does not grow with the horizon.

    Args:
        epsilons: The errors ε at which to measure conv(ε).
        checkpoints: When to record error and precision: a number of times, or the times.
        class_time: Also find when each class became right, which checks them at every step.
    """
    run = _run(*make_job(key, population, algorithm, horizon, epsilons, checkpoints, class_time))
    raise_for(run.status)
    return run


def simulate_many(
    key: Array,
    population: Population,
    algorithm: Algorithm,
    horizon: float,
    *,
    runs: int,
    schedule: str = "auto",
    progress: Callable[[int], object] | None = None,
    epsilons: Any = EPSILONS,
    checkpoints: Checkpoints = 100,
    class_time: bool = False,
) -> Run:
    """`simulate` for the keys `jax.random.fold_in(key, i)`, batched like `js.simulate_many`."""
    runs = checks.whole_number("runs", runs, 1, limits.RUNS)
    job = make_job(key, population, algorithm, horizon, epsilons, checkpoints, class_time)
    check_runs(job, runs)
    return work_for(job, schedule).run(runs, progress)


def draw(key: Array, population: Population, horizon: float) -> tuple[Array | None, Array]:
    """The [agent] true means and the [time, agent] samples that `simulate` uses with this key."""
    key, population = random.as_key(key), one_population(population)
    steps = checks.whole_number("horizon", horizon, 1, limits.HORIZON)
    checks.within_limit("the number of samples", steps * population.n_agents, limits.SAMPLES)
    population.check(steps, checks.floats(0))
    return _draw(key, population, steps)


@functools.partial(jax.jit, static_argnums=2)
def _draw(key: Array, population: Population, steps: int) -> tuple[Array | None, Array]:
    means, sample_key = true_means(key, population)[1], random.child(key, online.SAMPLES)
    return means, jax.vmap(lambda time: population.sample(sample_key, means, time))(
        jnp.arange(steps)
    )


def make_job(
    key: Array,
    population: Population,
    algorithm: Algorithm,
    horizon: float,
    epsilons: Any = EPSILONS,
    checkpoints: Checkpoints = 100,
    class_time: bool = False,
) -> Job:
    key, population = random.as_key(key), one_population(population)
    steps = checks.whole_number("horizon", horizon, 1, limits.HORIZON)
    algorithm = online.one_algorithm(algorithm, population.n_agents, population.levels is not None)
    population.check(steps, algorithm.sigma)
    request = Request(
        times=jnp.asarray(checkpoint_times(checkpoints, steps), jnp.int32),
        epsilons=checks.non_negative("epsilons").check(epsilons).ravel(),
        class_time=bool(class_time),
    )
    check_runs((key, population, algorithm, request), 1)
    return key, population, algorithm, request


def check_runs(job: Job, runs: int) -> None:
    _, population, _, request = job
    classes = 0 if population.levels is None else population.levels.size
    per_agent = 4 + 2 * request.epsilons.size
    check_results(4 * runs * (2 * classes * request.times.size + population.n_agents * per_agent))


def work_for(job: Job, schedule: str) -> Work:
    together = runs_together(schedule)
    return Work(seeded(one_run(together)), job, working_bytes(*job[1:3]), together)


def one_run(together: bool) -> Callable[..., Run]:
    return _run_together if together else _run


def working_bytes(population: Population, algorithm: Algorithm) -> int:
    size, key = population.n_agents, jax.random.key(0)
    state = jax.eval_shape(
        lambda a: online.begin(random.as_key(key), a, size, jnp.zeros(size)), algorithm
    )
    return 4 * size_in_bytes(state)


_REFUSAL = (
    "colme.simulate cannot be differentiated, as its measures jump with the parameters; use "
    "jaxstruct.expected for their means, or colme.replay for the estimates on given samples"
)
_run = lanewise(run_once, _REFUSAL)
_run_together = not_differentiable(run_once, _REFUSAL)
