"""The state of an algorithm during a run, and one step of it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._colme.local import Local
from jaxstruct._colme.protocol import Algorithm, expect_by_agent
from jaxstruct._colme.sample_checks import resolvable
from jaxstruct._colme.simulation.populations import in_default_precision
from jaxstruct._core import PyTree, checks, random
from jaxstruct._core.fusion import fold, materialize
from jaxstruct._core.offsets import Offset
from jaxstruct._runtime import Status

# The children of a run's key.
LABELS, SAMPLES, QUERIES = range(3)


class State(PyTree):
    """The state of an algorithm during a run. Fields other than these are private.

    Attributes:
        time: The number of steps taken.
        estimates: [agent] or [agent, d]; NaN once `status` is not OK, and for an agent with no
            sample unless the algorithm has a prior.
        status: A `Status` value.
    """

    time: Array
    estimates: Array
    status: Array
    algorithm: Algorithm
    key: Array
    local: Local
    memory: Any
    offset: Offset | None = None  # taken from all samples, if the first lay far from 0

    @property
    def messages(self) -> Array:
        """The number of messages that an agent has received, on average."""
        return self.algorithm.messages(self.memory, self.time, len(self.estimates))


def checked_algorithm(
    algorithm: Any, n_agents: int, has_means: bool, dimension: int | None = None
) -> Algorithm:
    checks.expect_type("algorithm", algorithm, Algorithm, "like collaborative(sigma=0.5)")
    if algorithm.needs_means() and not has_means:
        raise checks.InputError("the oracle must be given the agents' true means")
    expect_by_agent("sigma", algorithm.sigma, n_agents)
    return in_default_precision(algorithm.sized(n_agents, dimension))


def begin(
    key: Array,
    algorithm: Algorithm,
    n_agents: int,
    dimension: int | None,
    means: Array | None,
    *,
    is_ragged: bool,
    with_variances: bool = False,
) -> State:
    widths = () if dimension is None else (dimension + algorithm.takes_features,)
    local = Local.blank((*widths, n_agents), is_ragged, with_variances or algorithm.sigma is None)
    return State(
        time=jnp.int32(0),
        estimates=jnp.zeros(n_agents if dimension is None else (n_agents, dimension)),
        status=jnp.where(algorithm.is_valid(), jnp.int32(Status.OK), int(Status.INVALID_PARAMETER)),
        algorithm=algorithm,
        key=random.child(key, QUERIES),
        local=_stored(local),
        memory=algorithm.start(local, means if algorithm.needs_means() else None),
    )


def advance(state: State, samples: Array) -> State:
    """Take one step. The samples and the estimates are less the offset."""
    time, algorithm, samples = state.time + 1, state.algorithm, materialize(samples.T)
    counts = state.time if state.local.counts is None else state.local.counts
    local = state.local._replace(counts=counts).plus(samples)
    memory, estimates = algorithm.update(
        random.child(state.key, time), state.memory, local, samples
    )
    usable = resolvable(samples, 0 if algorithm.takes_features else algorithm.resolution)
    if local.counts.ndim:
        usable |= jnp.isnan(samples)
        estimates = jnp.where(algorithm.has_prior | (local.counts > 0), estimates, jnp.nan)
    is_settled = fold(jax.lax.bitwise_and, usable.ravel(), True) | (state.status != Status.OK)
    status = jnp.where(is_settled, state.status, int(Status.INVALID_SAMPLES))
    estimates = materialize(jnp.where(status == Status.OK, estimates.T, jnp.nan))
    return dataclasses.replace(
        state, time=time, estimates=estimates, status=status, local=_stored(local), memory=memory
    )


def _stored(local: Local) -> Local:
    """Drop a count that equals the time, since a second counter costs a GPU a kernel a step."""
    counts: Any = local.counts if local.counts.ndim else None
    return local._replace(counts=counts)
