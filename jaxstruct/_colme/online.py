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
        means = checks.MEANS.check(means)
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
    _check(state, samples[None])
    return advance(state, checks.floats(samples))


def _check(state: State, samples: Any) -> None:
    if samples.size and not checks.is_traced(samples, state):
        populations.refuse_missing(samples, int(state.time) + 1)
        populations.refuse_unresolvable(samples, np.asarray(state.algorithm.sigma))


@jax.jit
def advance(state: State, samples: Array) -> State:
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


def replay(state: State, samples: Any) -> tuple[State, Array]:
    """`step` through [time, agent] samples; return the last state and [time, agent] estimates.

    Estimates have exact derivatives in the samples and the algorithm's parameters, given who
    queried whom. Reverse mode keeps about 2√time states in memory.
    """
    samples = checks.numbers("samples", samples)
    checks.expect_shape(
        "samples", samples, (*samples.shape[:1], state.estimates.size), "[time, agent]"
    )
    _check(state, samples)
    return _replay(state, checks.floats(samples))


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
