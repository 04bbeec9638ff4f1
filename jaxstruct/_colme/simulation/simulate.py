"""`simulate` and `simulate_many` for mean estimation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme import limits
from jaxstruct._colme.algorithms.catalog import for_features
from jaxstruct._colme.builtin import traits
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.sample_checks import refuse_unresolvable_offset, warn_if_contradicted
from jaxstruct._colme.simulation.populations import Population, checked_population
from jaxstruct._colme.simulation.recorded import Recorded
from jaxstruct._colme.simulation.results import Run
from jaxstruct._colme.simulation.run import Request, run_once
from jaxstruct._colme.simulation.state import MEANS, SAMPLES, State, checked_algorithm
from jaxstruct._core import checks, random
from jaxstruct._core.limits import HORIZON
from jaxstruct._core.offsets import restored_exactly
from jaxstruct._runtime import CHECKPOINTS, Checkpoints, Job, Simulator, checkpoint_times
from jaxstruct._runtime.batch import size_in_bytes
from jaxstruct._runtime.measures import Record, checked_measures
from jaxstruct._runtime.simulator import FEW_STEPWISE_RUNS

EPSILONS = (0.1, 0.01)


def make_job(
    key: Array,
    population: Population,
    algorithm: Algorithm,
    horizon: float,
    *,
    epsilons: npt.ArrayLike = EPSILONS,
    checkpoints: Checkpoints = CHECKPOINTS,
    class_time: bool = False,
    record: Record[State] | None = None,
) -> Job:
    """Run `algorithm` on `population` for `horizon` steps.

    A key gives the same means and samples for every algorithm. `jax.jit` and `jax.vmap` work over
    the key, the population and the algorithm. Memory does not grow with the horizon.

    Args:
        epsilons: The errors ε at which to measure conv(ε).
        checkpoints: When to record error and precision: a number of times, or the times.
        class_time: Also find when each class became right, which checks them at every step.
        record: Functions of the `State`, by name. `run.recorded[name]` gets a row of each one's
            values for each checkpoint.
    """
    key, population = random.as_key(key), checked_population(population)
    steps = checks.whole_number("horizon", horizon, 1, HORIZON)
    if population.has_features and isinstance(algorithm, Algorithm):
        algorithm = for_features(algorithm)
    elif traits(algorithm).takes_features:
        raise checks.InputError("a regression needs linear(), or from_samples with features")
    size, dimension, offset = population.n_agents, population.dimension, population.offset
    algorithm = checked_algorithm(algorithm, size, population.has_means, dimension)
    population.check(steps, traits(algorithm).resolution)
    if offset is not None and not (algorithm.shift_invariant or checks.is_traced(population)):
        refuse_unresolvable_offset(algorithm, offset, population.spread())
    if isinstance(population, Recorded) and not checks.is_traced(population, algorithm):
        with jax.ensure_compile_time_eval():
            warn_if_contradicted(algorithm, *population.moments())
    request = Request(
        times=checkpoint_times(checkpoints, steps),
        epsilons=checks.non_negative("epsilons").check(epsilons).ravel(),
        class_time=bool(class_time),
        record=checked_measures(record),
    )
    return Job(key, population, algorithm, request)


def _warn_of_equal_runs(job: Job, runs: int | None) -> None:
    checks.warn_if(
        type(job.environment) is Recorded and runs is not None and runs > 1,
        "every run replays the same samples, so their spread is no error bar; "
        "use from_samples(..., resample=True)",
    )


def with_offset(job: Job, run: Run) -> Run:
    """Add the population's offset to the means and the estimates, and say what ε the run had."""
    epsilons = checks.in_numpy_if_known(job.request.epsilons)
    shape = *run.times.shape[:-1], epsilons.size
    run = dataclasses.replace(
        run, epsilons=checks.array_module(epsilons).broadcast_to(epsilons, shape)
    )
    names, offset = ("estimates", "means", "class_means"), job.environment.offset
    return dataclasses.replace(run, **{x: restored_exactly(offset, getattr(run, x)) for x in names})


def draw(
    key: Array, population: Population, horizon: float
) -> tuple[ArrayLike | None, ArrayLike | tuple[ArrayLike, ArrayLike]]:
    """Return the true means and the samples that `simulate` uses with this key.

    Args:
        key: The key of the run.
        population: The agents.
        horizon: The number of steps. There may be 2²⁸ numbers in all.

    Returns:
        The `[agent]` means, or None if they are unknown, and the `[time, agent]` samples. The means
        of a `population` of your own are `[time, agent]`. Vectors add a last axis. The samples of a
        regression are a pair: the features and the responses.
    """
    key, population = random.as_key(key), checked_population(population)
    steps = checks.whole_number("horizon", horizon, 1, HORIZON)
    checks.within_limit(
        "the number of samples", steps * population.n_agents * population.width, limits.SAMPLES
    )
    population.check(steps, checks.floats(0))
    means, samples = (restored_exactly(population.offset, x) for x in _draw(key, population, steps))
    return means, (samples[..., :-1], samples[..., -1]) if population.has_features else samples


@functools.partial(jax.jit, static_argnums=2)
def _draw(key: Array, population: Population, steps: int) -> tuple[Array | None, Array]:
    means_key, sample_key = random.child(key, MEANS), random.child(key, SAMPLES)

    def at(time: Array) -> tuple[Array | None, Array]:
        means = population.true_means(means_key, time)
        return means, population.sample(sample_key, means, time)

    return jax.vmap(at, out_axes=(0 if population.drifts else None, 0))(jnp.arange(steps))


def _result_bytes(job: Job) -> int:
    _, population, _, request = job
    classes = population.n_classes
    per_agent = 2 + 2 * population.width + 2 * request.epsilons.size
    recorded = size_in_bytes(jax.eval_shape(run_once, *job).recorded) if request.record else 0
    return recorded + 4 * (2 * classes * request.times.size + population.n_agents * per_agent)


SIMULATOR = Simulator(
    run_once,
    result_bytes=_result_bytes,
    is_narrow=lambda job, runs: runs * job.environment.n_agents < FEW_STEPWISE_RUNS,
    cpu_options={"xla_cpu_prefer_vector_width": 512},  # a step is a few passes over large tables
    refusal="colme.simulate cannot be differentiated, as its measures jump with the parameters; "
    "use jaxstruct.expected for their means, or colme.replay for the estimates on given samples",
)
simulate, simulate_many = SIMULATOR.entry_points(make_job, with_offset, _warn_of_equal_runs)
