"""The interface that every estimation algorithm provides."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme.view import ETA, radius
from jaxstruct._core import PyTree, checks
from jaxstruct._core.checks import SIGMA


class PeerCounts(NamedTuple):
    """For each agent, the sizes of its estimated and true classes, itself included."""

    kept: Array  # in its estimated class
    right: Array  # of those, in its true class
    possible: Array  # in its true class, and its neighbours if there is a graph


class Algorithm(PyTree):
    """The base class. Its own methods are those of the Local baseline."""

    sigma: Array
    delta: Array
    eta: Array
    radius_scale: Array

    def sized(self, n_agents: int) -> "Algorithm":
        """Check the number of agents, and fill in what depends on it. Runs outside `jit`."""
        return self

    def is_valid(self) -> Array:
        radii = SIGMA.holds(self.sigma) & checks.RADIUS_SCALE.holds(self.radius_scale)
        return radii & checks.DELTA.holds(self.delta) & ETA.holds(self.eta)

    def radius(self, n: ArrayLike, events: int) -> Array:
        sigma = self.radius_scale * self.sigma
        return radius(n, sigma=sigma, delta=self.delta, n_agents=events)

    def needs_means(self) -> bool:
        return False

    def start(self, n_agents: int, means: Array | None) -> Any:
        """The memory before any sample. `means` is None unless `needs_means`."""
        return None

    def update(self, key: Array, memory: Any, time: Array, own: Array) -> tuple[Any, Array]:
        """The memory and the estimates, once the local means `own` hold `time` samples."""
        return memory, own

    def peers(self, memory: Any) -> Array:
        raise checks.InputError("the local baseline has no peers")

    def count_peers(self, memory: Any, means: Array, class_sizes: Array) -> PeerCounts:
        alone = jnp.ones_like(class_sizes)
        return PeerCounts(alone, alone, class_sizes)


def class_width(means: Array, eta: Array) -> Array:
    """Return the largest true gap within a class: η, with room for rounding unless it is 0."""
    return jnp.where(eta > 0, eta + 2 * jnp.finfo(means.dtype).eps * abs(means).max(), 0)


def same_class(peer_means: Array, own_means: Array, within: Array) -> Array:
    """Return whether peers are in an agent's true class (Definitions 21 and 26)."""
    return (peer_means >= own_means - within) & (peer_means <= own_means + within)


def class_targets(means: Array, eta: Array) -> tuple[Array, Array]:
    """Return the mean (4.15) and size of each agent's true class, with no [agent, agent] table."""
    ordered, within = jnp.sort(means), class_width(means, eta)
    first = jnp.searchsorted(ordered, means - within, side="left")
    end = jnp.searchsorted(ordered, means + within, side="right")
    centre, size = ordered[ordered.size // 2], (end - first).astype(jnp.int32)
    sums = jnp.cumulative_sum(ordered - centre, include_initial=True)
    mixed = centre + (sums[end] - sums[first]) / size
    return jnp.where(ordered[first] == ordered[end - 1], means, mixed), size
