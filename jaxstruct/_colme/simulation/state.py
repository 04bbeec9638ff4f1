"""The state of an algorithm during a run, and one step of it."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxstruct._colme.local import Local
from jaxstruct._colme.protocol import Algorithm, expect_by_agent
from jaxstruct._colme.sample_checks import resolvable
from jaxstruct._colme.simulation.populations import in_default_precision
from jaxstruct._core import PyTree, checks, random
from jaxstruct._core.fusion import any_of, materialize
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
        means: The true means, if `init` was given them or the population knows them; else None.
    """

    time: Array
    estimates: Array
    status: Array
    algorithm: Algorithm
    key: Array
    local: Local
    memory: object
    offset: Offset | None = None  # taken from all samples, if the first lay far from 0
    means: Array | None = None

    _printed = ("algorithm", "time", "estimates", "status")

    @property
    def _local(self) -> Local:
        """Without gaps `local` does not keep count, since a second counter costs a GPU a kernel."""
        return self.local if self.local.counts.ndim else self.local._replace(counts=self.time)

    @property
    def counts(self) -> Array:
        """[agent] the number of its own samples."""
        return jnp.broadcast_to(self._local.counts, (self.local.n_agents,))

    @property
    def messages(self) -> Array:
        """The number of messages that an agent has received, on average."""
        return self.algorithm.messages(self.memory, self.time, len(self.estimates))


def checked_algorithm(
    algorithm: Algorithm, n_agents: int, has_means: bool, dimension: int | None = None
) -> Algorithm:
    checks.expect_type("algorithm", algorithm, Algorithm, "like collaborative(sigma=0.5)")
    if algorithm.needs_means() and not has_means:
        raise checks.InputError("the oracle must be given the agents' true means")
    expect_by_agent("sigma", algorithm.sigma, n_agents)
    return in_default_precision(algorithm.sized(n_agents, dimension))


def advance(state: State, samples: Array) -> State:
    """Take one step. The samples and the estimates are less the offset."""
    algorithm = state.algorithm
    time = state.time + 1
    samples = materialize(samples.T)
    local = state._local.plus(samples)
    memory, estimates = algorithm.update(
        random.child(state.key, time), state.memory, local, samples
    )
    usable = resolvable(samples, 0 if algorithm.takes_features else algorithm.resolution)
    if local.counts.ndim:
        usable |= jnp.isnan(samples)
        estimates = jnp.where(algorithm.has_prior | (local.counts > 0), estimates, jnp.nan)
    else:
        local = local._replace(counts=state.local.counts)
    is_settled = ~any_of(~jnp.ravel(usable)) | (state.status != Status.OK)
    status = jnp.where(is_settled, state.status, int(Status.INVALID_SAMPLES))
    estimates = materialize(jnp.where(status == Status.OK, estimates.T, jnp.nan))
    return dataclasses.replace(
        state, time=time, estimates=estimates, status=status, local=local, memory=memory
    )
