"""Runs an algorithm one step at a time, for samples that arrive live."""

import dataclasses
import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from jaxstruct._colme import limits, sample_checks
from jaxstruct._colme.builtin import BuiltIn, Knowledge, traits
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.simulation.state import (
    QUERIES,
    State,
    advance,
    checked_algorithm,
    first_memory,
    told,
)
from jaxstruct._core import checks, random
from jaxstruct._core.offsets import find_offset, find_offsets, less, restored_exactly
from jaxstruct._runtime import Status

_advance = jax.jit(advance, inline=True)  # so that a loop around it sees which fields are constant


def init(
    algorithm: Algorithm,
    n_agents: int,
    *,
    dimension: int | None = None,
    means: npt.ArrayLike | None = None,
    key: Array | None = None,
    gaps: bool = True,
) -> State:
    """Return the `State` before any sample. `simulate` is a loop of steps from it.

    Args:
        algorithm: A built-in algorithm, or an `Algorithm` of your own.
        n_agents: The number of agents.
        dimension: The length of a sample that is a vector, or a regression's number of features.
        means: The true means or coefficients, by agent. No algorithm but the oracle sees them.
        key: For an algorithm, a strategy or a reply that is random; key 0 by default.
        gaps: Whether a sample may be missing. Without gaps a step is faster, and NaN is refused.
    """
    size = checks.whole_number("n_agents", n_agents, 1, limits.AGENTS)
    dimension = None if dimension is None else sample_checks.checked_dimension(dimension)
    algorithm = checked_algorithm(algorithm, size, means is not None, dimension)
    shape, axes = ((size, dimension), "[agent, d]") if dimension else ((size,), "[agent]")
    true_means = None
    if means is not None:
        true_means = checks.MEANS.check(means)
        checks.expect_shape("means", true_means, shape, axes)
    key = random.child(random.as_key(jax.random.key(0) if key is None else key), QUERIES)
    state = State(
        time=jnp.int32(0),
        estimates=jnp.zeros(shape),
        status=jnp.where(algorithm.is_valid(), jnp.int32(Status.OK), int(Status.INVALID_PARAMETER)),
        algorithm=algorithm,
        key=key,
        memory=first_memory(algorithm, random.child(key, 0), size, dimension, bool(gaps)),
        arrivals=jnp.zeros(size, jnp.int32) if gaps else None,
        means=true_means,
    )
    if not traits(algorithm).needs_means:
        return state
    exact = checks.numbers("means", means)  # of which only the differences matter
    return told(state, less((find_offsets if dimension else find_offset)(exact), exact))


@checks.typed
def step(state: State, samples: npt.ArrayLike, *, features: npt.ArrayLike | None = None) -> State:
    """Give every agent its next sample, and return the new state. It is a pure function.

    Args:
        state: The result of `init`, `step` or `replay`.
        samples: `[agent]` or `[agent, d]`. NaN, or a masked entry, is no sample. Each agent's
            radius follows its own count.
        features: `[agent, d]`, for `regression`. The samples are then the responses.

    Examples:
        >>> from jaxstruct import colme
        >>> state = init(colme.collaborative(sigma=0.5), n_agents=2)
        >>> step(state, [0.0, 1.0]).estimates.tolist()
        [0.5, 0.5]
    """
    state, samples = centred(state, _checked(state, samples, features, ())[None])
    state = _advance(state, samples[0])
    if not checks.is_traced(state) and int(state.time).bit_count() == 1:
        _warn(state)
    return restored(state)


@checks.typed
def replay(
    state: State, samples: npt.ArrayLike, *, features: npt.ArrayLike | None = None
) -> tuple[State, checks.Numbers]:
    """Take many steps at once, and return the last state and the estimates after every step.

    Estimates have exact derivatives in the samples and the algorithm's parameters, given who
    queried whom. Reverse mode keeps about 2√time states in memory.

    Args:
        state: The result of `init`, `step` or `replay`.
        samples: `[time, agent]` or `[time, agent, d]`, with NaN for none.
        features: `[time, agent, d]`, for `regression`.
    """
    samples = _checked(state, samples, features, ("time",))
    if not len(samples):
        return state, jnp.zeros((0, *state.estimates.shape))
    state, estimates = _replay(*centred(state, samples))
    if not checks.is_traced(state):
        _warn(state)
    return restored(state), restored_exactly(state.offset, estimates)


def _checked(
    state: State, samples: object, features: object, leading: tuple[str, ...]
) -> checks.Numbers:
    if traits(state.algorithm).takes_features != (features is not None):
        raise checks.InputError("features= and the algorithm regression() go together")
    table, own = sample_checks.with_gaps("samples", samples), state.estimates.shape
    wanted = (*table.shape[: len(leading)], *(own if features is None else own[:1]))
    if len(own) == 1 and table.shape[:-1] == wanted:
        raise checks.InputError(f"for vectors, pass dimension={table.shape[-1]} to init")
    axes = [*leading, "agent", "d"]
    checks.expect_shape("samples", table, wanted, f"[{', '.join(axes[: len(wanted)])}]")
    if features is not None:
        features = sample_checks.with_gaps("features", features)
        checks.expect_shape("features", features, (*wanted, own[1]), f"[{', '.join(axes)}]")
    return sample_checks.joined(table, features)


def centred(state: State, samples: checks.Numbers) -> tuple[State, Array]:
    """Check [time, agent] samples, and take the offset from them. The first samples set that."""
    if checks.is_traced(samples, state):
        return state, less(state.offset, samples)
    samples = np.asarray(samples)
    sample_checks.refuse_infinite(samples, int(state.time) + 1)
    if state.arrivals is None and np.isnan(samples).any():
        raise checks.InputError("a sample is missing, but init was given gaps=False")
    if not (kind := traits(state.algorithm)).takes_features:
        sigma = np.asarray(kind.resolution)
        is_first = not np.any(state.time if state.arrivals is None else np.asarray(state.arrivals))
        if is_first and state.algorithm.shift_invariant:
            state = dataclasses.replace(state, offset=sample_checks.offset_of(samples, sigma))
        if kind.sigma is None:
            sigma = sample_checks.own_range(samples.astype(float))
        own = samples - (state.offset.exact() if state.offset else 0.0)
        sample_checks.refuse_unresolvable(own, sigma)
    return state, less(state.offset, samples)


def restored(state: State) -> State:
    # Far from 0 these are NumPy's doubles, which JAX takes wherever it takes its own arrays.
    estimates = cast(Array, restored_exactly(state.offset, state.estimates))
    return dataclasses.replace(state, estimates=estimates)


def _warn(state: State) -> None:
    if not (isinstance(state.algorithm, BuiltIn) and isinstance(state.memory, Knowledge)):
        return
    local = state.memory.local
    sample_checks.warn_if_contradicted(state.algorithm, local.squares, local.freedom)
    if state.algorithm.takes_features:
        checks.warn_if(
            np.isnan(state.estimates[:, 0]) & (local.counts > local.width),
            "some estimates are NaN, as their features are too nearly collinear for this "
            "precision; centre and scale them, or enable x64",
        )


@jax.jit
def _replay(state: State, samples: Array) -> tuple[State, Array]:
    @jax.checkpoint
    def one(state: State, row: Array) -> tuple[State, Array]:
        state = advance(state, row)
        return state, state.estimates

    def several(state: State, block: Array) -> tuple[State, Array]:
        return jax.lax.scan(one, state, block)

    side = math.isqrt(len(samples))
    square, rest = samples[: side**2].reshape(side, side, *samples.shape[1:]), samples[side**2 :]
    state, early = jax.lax.scan(jax.checkpoint(several), state, square)
    state, late = several(state, rest)
    return state, jnp.concatenate([early.reshape(-1, *early.shape[2:]), late])


@checks.typed
def peers(state: State) -> Array:
    """Return the `[peer, agent]` mask of those that each agent of a `state` has heard and kept.

    On a graph, return the `[E, 2]` edges that are uncut. Their number varies, so that works neither
    under `jit` nor in `record`. For your own algorithm, return what its `peers` does.
    """
    if (found := state.algorithm.peers(state.memory)) is None:
        raise checks.InputError(
            "only ColME and its versions have peers, and algorithms that define peers(memory)"
        )
    return found
