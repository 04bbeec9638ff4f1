"""One run of mean estimation: `init`, then `step` after `step`, measured as it goes."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.simulation import online
from jaxstruct._colme.simulation.measures import LastFaults, Truth
from jaxstruct._colme.simulation.populations import Population
from jaxstruct._colme.simulation.results import Run
from jaxstruct._colme.simulation.state import LABELS, SAMPLES, State
from jaxstruct._core import PyTree, random, static
from jaxstruct._core.offsets import restored
from jaxstruct._runtime import Status
from jaxstruct._runtime.checkpoints import at_checkpoints
from jaxstruct._runtime.measures import Measures, measured


class Request(PyTree):
    times: Array
    epsilons: Array
    class_time: bool = static(False)
    record: Measures[State] = static(())


class _Progress(NamedTuple):
    state: State
    faults: LastFaults | None  # None if the true means are unknown

    @property
    def time(self) -> Array:
        return self.state.time


def run_once(key: Array, population: Population, algorithm: Algorithm, request: Request) -> Run:
    labels, means = true_means(key, population)
    truth = Truth.of(population, labels, algorithm.eta)
    sample_key = random.child(key, SAMPLES)

    def measured_step(now: _Progress) -> _Progress:
        samples = population.sample(sample_key, means, now.time)
        if population.has_features:
            state = online.step(now.state, samples[:, -1], features=samples[:, :-1])
        else:
            state = online.step(now.state, samples)
        return _Progress(state, truth and now.faults and now.faults.after(state, truth))

    def advance(now: _Progress, stop: Array) -> _Progress:
        return lax.while_loop(lambda now: now.time < stop, measured_step, now)

    def measure(now: _Progress) -> tuple[Array | None, dict[str, Array]]:
        recorded = measured(request.record, _in_the_users_units(now.state, population))
        return truth and truth.by_class_now(now.state), recorded

    state = online.init(
        algorithm,
        population.n_agents,
        dimension=population.dimension,
        means=means,
        key=key,
        gaps=population.is_ragged,
    )
    if algorithm.sigma is not None:  # the variances would serve only a warning, outside `jit`
        state = dataclasses.replace(state, local=state.local._replace(variances=None))
    status = jnp.where(population.is_valid(), state.status, int(Status.INVALID_SAMPLES))
    faults = truth and LastFaults.blank(population.n_agents, request.epsilons, request.class_time)
    start = _Progress(dataclasses.replace(state, status=status), faults)
    (end, faults), (curves, recorded) = at_checkpoints(advance, measure, start, request.times)
    end = lax.optimization_barrier(end)  # or XLA keeps a blank table all along, to stand for η = 0

    run = Run(
        times=request.times,
        estimates=end.estimates,
        status=end.status,
        messages=jnp.where(end.status == Status.OK, end.messages, jnp.nan),
        held_out_error=population.held_out_error(sample_key, end.estimates),
        recorded=recorded,
    )
    if truth is None or faults is None or curves is None:
        return run
    overall, by_class, by_agent = truth.summaries(end, faults, curves)
    return dataclasses.replace(
        run,
        means=means,
        class_means=population.levels,
        class_sizes=truth.members,
        overall=overall,
        by_class=by_class,
        by_agent=by_agent,
    )


def true_means(key: Array, population: Population) -> tuple[Array | None, Array | None]:
    """Return this run's class labels and true means."""
    labels = population.draw_labels(random.child(key, LABELS))
    return labels, None if population.levels is None else population.levels[labels]


def _in_the_users_units(state: State, population: Population) -> State:
    """Add back the offset that the population takes from its samples."""
    estimates, means = restored(population.offset, (state.estimates, state.means))
    return dataclasses.replace(state, estimates=estimates, means=means, offset=population.offset)
