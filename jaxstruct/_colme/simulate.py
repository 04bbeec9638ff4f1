"""`simulate` and `simulate_many` for mean estimation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._colme import limits, online
from jaxstruct._colme.populations import Population, checked_population
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.results import Run
from jaxstruct._colme.run import Request, run_once, true_means
from jaxstruct._core import checks, random
from jaxstruct._core.limits import HORIZON
from jaxstruct._core.offsets import restored_exactly
from jaxstruct._runtime import CHECKPOINTS, Checkpoints, Job, Simulator, checkpoint_times

EPSILONS = (0.1, 0.01)


def simulate(
    key: Array,
    population: Population,
    algorithm: Algorithm,
    horizon: float,
    *,
    epsilons: Any = EPSILONS,
    checkpoints: Checkpoints = CHECKPOINTS,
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
    job = make_job(key, population, algorithm, horizon, epsilons, checkpoints, class_time)
    return _restored(job, SIMULATOR.run_one(job))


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
    checkpoints: Checkpoints = CHECKPOINTS,
    class_time: bool = False,
) -> Run:
    """`simulate` for the keys `jax.random.fold_in(key, i)`, batched like `js.simulate_many`."""
    job = make_job(key, population, algorithm, horizon, epsilons, checkpoints, class_time)
    return _restored(job, SIMULATOR.run_many(job, runs, schedule, progress))


def _restored(job: Job, run: Run) -> Run:
    """Add the population's offset to the means and the estimates."""
    names, offset = ("estimates", "means", "class_means"), job.environment.offset
    return dataclasses.replace(run, **{x: restored_exactly(offset, getattr(run, x)) for x in names})


def draw(key: Array, population: Population, horizon: float) -> tuple[Array | None, Array]:
    """The [agent] true means and the [time, agent] samples that `simulate` uses with this key."""
    key, population = random.as_key(key), checked_population(population)
    steps = checks.whole_number("horizon", horizon, 1, HORIZON)
    checks.within_limit("the number of samples", steps * population.n_agents, limits.SAMPLES)
    population.check(steps, checks.floats(0))
    means, samples = (restored_exactly(population.offset, x) for x in _draw(key, population, steps))
    return means, samples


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
    epsilons: Any,
    checkpoints: Checkpoints,
    class_time: bool = False,
) -> Job:
    key, population = random.as_key(key), checked_population(population)
    steps = checks.whole_number("horizon", horizon, 1, HORIZON)
    algorithm = online.checked_algorithm(
        algorithm, population.n_agents, population.levels is not None
    )
    population.check(steps, algorithm.sigma)
    request = Request(
        times=checkpoint_times(checkpoints, steps),
        epsilons=checks.non_negative("epsilons").check(epsilons).ravel(),
        class_time=bool(class_time),
    )
    return Job(key, population, algorithm, request)


def _result_bytes(job: Job) -> int:
    _, population, _, request = job
    classes = 0 if population.levels is None else population.levels.size
    per_agent = 4 + 2 * request.epsilons.size
    return 4 * (2 * classes * request.times.size + population.n_agents * per_agent)


SIMULATOR = Simulator(
    run_once,
    result_bytes=_result_bytes,
    cpu_options={"xla_cpu_prefer_vector_width": 512},  # a step is a few passes over large tables
    refusal="colme.simulate cannot be differentiated, as its measures jump with the parameters; "
    "use jaxstruct.expected for their means, or colme.replay for the estimates on given samples",
)
