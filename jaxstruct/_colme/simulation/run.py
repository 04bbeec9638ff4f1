"""One run of mean estimation: `init`, then `step` after `step`, measured as it goes."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._colme.builtin import BuiltIn, Knowledge, traits
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.simulation import online
from jaxstruct._colme.simulation.measures import LastFaults, Truth
from jaxstruct._colme.simulation.populations import Population
from jaxstruct._colme.simulation.results import Run
from jaxstruct._colme.simulation.state import MEANS, SAMPLES, State, advance, told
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
    carried: State
    faults: LastFaults | None  # None if the true means are unknown

    @property
    def time(self) -> Array:
        return self.carried.time

    @property
    def state(self) -> State:
        """The state, with a count that all agents share read from the time.

        A second counter in the loops would cost a GPU three more kernels at every checkpoint.
        """
        memory, is_built_in = self.carried.memory, isinstance(self.carried.algorithm, BuiltIn)
        if not (is_built_in and isinstance(memory, Knowledge) and memory.local.counts.ndim == 0):
            return self.carried
        local = memory.local._replace(counts=self.time)
        return dataclasses.replace(self.carried, memory=memory._replace(local=local))


def run_once(key: Array, population: Population, algorithm: Algorithm, request: Request) -> Run:
    means_key, sample_key = random.child(key, MEANS), random.child(key, SAMPLES)
    eta = traits(algorithm).eta
    truth = Truth.of(population, means_key, eta)

    def truth_in(state: State) -> Truth | None:
        if truth is None or state.means is None or not population.drifts:
            return truth
        return truth.moved(state.means, eta)

    def measured_step(now: _Progress) -> _Progress:
        state = _moved(now.state, population, means_key) if population.drifts else now.state
        truth = truth_in(state)
        state = advance(state, population.sample(sample_key, truth and truth.means, now.time))
        return _Progress(state, truth and now.faults and now.faults.after(state, truth))

    def run_until(now: _Progress, stop: Array) -> _Progress:
        return lax.while_loop(lambda now: now.time < stop, measured_step, now)

    def measure(now: _Progress) -> tuple[Array | None, dict[str, Array]]:
        truth, recorded = truth_in(now.state), measured(request.record, _restored(now.state))
        return truth and truth.by_class_now(now.state), recorded

    state = _first_state(key, population, algorithm, truth and truth.means)
    faults = truth and LastFaults.blank(population.n_agents, request.epsilons, request.class_time)
    start = _Progress(state, faults)
    final, rows = at_checkpoints(run_until, measure, start, request.times)
    curves, recorded = rows
    # Without the barrier, XLA keeps a blank table all along, to stand for η = 0.
    end, faults = lax.optimization_barrier(final.state), final.faults

    run = Run(
        times=request.times,
        estimates=end.estimates,
        status=end.status,
        messages=jnp.where(end.status == Status.OK, end.messages, jnp.nan),
        held_out_error=population.held_out_error(sample_key, end.estimates),
        recorded=recorded,
    )
    if (last := truth_in(end)) is None or faults is None or curves is None:
        return run
    overall, by_class, by_agent = last.summaries(end, faults, curves)
    return dataclasses.replace(
        run,
        means=last.means,
        class_means=last.means.mean(0, keepdims=True) if population.drifts else population.levels,
        class_sizes=last.members,
        overall=overall,
        by_class=by_class,
        by_agent=by_agent,
    )


def _first_state(
    key: Array, population: Population, algorithm: Algorithm, means: Array | None
) -> State:
    state = online.init(
        algorithm,
        population.n_agents,
        dimension=population.dimension,
        means=means,
        key=key,
        gaps=population.is_ragged,
    )
    memory = state.memory
    if traits(algorithm).sigma is not None and isinstance(memory, Knowledge):
        # The variances would serve only a warning, outside `jit`.
        memory = memory._replace(local=memory.local.without_variances())
    status = jnp.where(population.is_valid(), state.status, int(Status.INVALID_SAMPLES))
    return dataclasses.replace(state, memory=memory, status=status, offset=population.offset)


def _moved(state: State, population: Population, key: Array) -> State:
    """Return the state with the true means of its next step."""
    means = population.true_means(key, state.time)
    assert means is not None
    is_settled = jnp.isfinite(means).all() | (state.status != Status.OK)
    status = jnp.where(is_settled, state.status, int(Status.INVALID_SAMPLES))
    return told(dataclasses.replace(state, means=means, status=status), means)


def _restored(state: State) -> State:
    """Add back the offset that the population takes from its samples."""
    estimates, means = restored(state.offset, (state.estimates, state.means))
    return dataclasses.replace(state, estimates=estimates, means=means)
