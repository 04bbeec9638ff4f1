"""Runs an algorithm one step at a time, for samples that arrive live."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._colme import limits, populations
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._core import Compensated, PyTree, checks, random
from jaxstruct._core.fusion import fold, materialize
from jaxstruct._core.offsets import Offset, find_offset, less, restored_exactly
from jaxstruct._runtime import Status

# The children of a run's key.
LABELS, SAMPLES, QUERIES = range(3)


class State(PyTree):
    """The state of an algorithm during a run. Fields other than these are private.

    Attributes:
        time: The number of steps taken.
        estimates: [agent]; NaN once `status` is not OK.
        status: A `Status` value.
    """

    time: Array
    estimates: Array
    status: Array
    algorithm: Algorithm
    key: Array
    local_means: Compensated
    memory: Any
    offset: Offset | None = None  # taken from all samples, if the first lay far from 0


def checked_algorithm(algorithm: Any, n_agents: int, has_means: bool) -> Algorithm:
    checks.expect_type("algorithm", algorithm, Algorithm, "like collaborative(sigma=0.5)")
    if algorithm.needs_means() and not has_means:
        raise checks.InputError("the oracle must be given the agents' true means")
    return populations.in_default_precision(algorithm.sized(n_agents))


def init(
    algorithm: Algorithm, n_agents: int, *, means: Any = None, key: Array | None = None
) -> State:
    """The state before any sample.

    Args:
        means: [agent] true means, which only the oracle needs or sees.
        key: For a strategy that is random; key 0 by default.
    """
    size = checks.whole_number("n_agents", n_agents, 1, limits.AGENTS)
    algorithm = checked_algorithm(algorithm, size, means is not None)
    if means is not None:
        checks.MEANS.check(means)
        means = less(find_offset(means), means)  # only their differences matter
        checks.expect_shape("means", means, (size,), "[agent]")
    return begin(random.as_key(jax.random.key(0) if key is None else key), algorithm, size, means)


def begin(key: Array, algorithm: Algorithm, n_agents: int, means: Array | None) -> State:
    return State(
        time=jnp.int32(0),
        estimates=jnp.zeros(n_agents),
        status=jnp.where(algorithm.is_valid(), jnp.int32(Status.OK), int(Status.INVALID_PARAMETER)),
        algorithm=algorithm,
        key=random.child(key, QUERIES),
        local_means=Compensated.zeros(n_agents),
        memory=algorithm.start(n_agents, means if algorithm.needs_means() else None),
    )


def step(state: State, samples: Any) -> State:
    """Give every agent its next sample; they perceive, query and estimate.

    >>> from jaxstruct import colme
    >>> state = init(colme.collaborative(sigma=0.5), n_agents=2)
    >>> step(state, [0.0, 1.0]).estimates.tolist()
    [0.5, 0.5]
    """
    samples = checks.numbers("samples", samples)
    checks.expect_shape("samples", samples, state.estimates.shape, "[agent]")
    state, samples = _centred(state, samples[None])
    return _restored(_advance(state, samples[0]))


def _centred(state: State, samples: Any) -> tuple[State, Array]:
    """Check [time, agent] samples, and take the offset from them. The first step sets that."""
    if checks.is_traced(samples, state):
        return state, less(state.offset, samples)
    populations.refuse_missing(samples, int(state.time) + 1)
    sigma = np.asarray(state.algorithm.sigma)
    if int(state.time) == 0:
        state = dataclasses.replace(state, offset=find_offset(samples[0], sigma))
    populations.refuse_unresolvable(
        samples - (state.offset.exact() if state.offset else 0.0), sigma
    )
    return state, less(state.offset, samples)


def _restored(state: State) -> State:
    return dataclasses.replace(state, estimates=restored_exactly(state.offset, state.estimates))


def advance(state: State, samples: Array) -> State:
    """Take one step. The samples and the estimates are less the offset."""
    time, algorithm, before = state.time + 1, state.algorithm, state.local_means
    samples = materialize(samples)
    local_means = materialize(before.plus((samples - before.high - before.low) / time))
    memory, estimates = algorithm.update(
        random.child(state.key, time), state.memory, time, local_means.high
    )
    usable = fold(jax.lax.bitwise_and, populations.resolvable(samples, algorithm.sigma), True)
    status = jnp.where(
        usable | (state.status != Status.OK), state.status, int(Status.INVALID_SAMPLES)
    )
    estimates = materialize(jnp.where(status == Status.OK, estimates, jnp.nan))
    return dataclasses.replace(
        state, time=time, estimates=estimates, status=status, local_means=local_means, memory=memory
    )


_advance = jax.jit(advance)


def replay(state: State, samples: Any) -> tuple[State, Array]:
    """`step` through [time, agent] samples; return the last state and [time, agent] estimates.

    Estimates have exact derivatives in the samples and the algorithm's parameters, given who
    queried whom. Reverse mode keeps about 2√time states in memory.
    """
    samples = checks.numbers("samples", samples)
    checks.expect_shape(
        "samples", samples, (*samples.shape[:1], state.estimates.size), "[time, agent]"
    )
    if not len(samples):
        return state, jnp.zeros(samples.shape)
    state, estimates = _replay(*_centred(state, samples))
    return _restored(state), restored_exactly(state.offset, estimates)


@jax.jit
def _replay(state: State, samples: Array) -> tuple[State, Array]:
    @jax.checkpoint
    def one(state: State, row: Array) -> tuple[State, Array]:
        state = advance(state, row)
        return state, state.estimates

    def several(state: State, block: Array) -> tuple[State, Array]:
        return jax.lax.scan(one, state, block)

    side = math.isqrt(len(samples))
    square, rest = samples[: side**2].reshape(side, side, samples.shape[1]), samples[side**2 :]
    state, early = jax.lax.scan(jax.checkpoint(several), state, square)
    state, late = several(state, rest)
    return state, jnp.concatenate([early.reshape(-1, samples.shape[1]), late])


def peers(state: State) -> Array:
    """The current classes: a [peer, agent] mask, or on a graph the [E, 2] uncut edges.

    The number of edges varies, so on a graph this works outside `jit` only.
    """
    return state.algorithm.peers(state.memory)
