"""The interface that every estimation algorithm provides."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme.local import Local, moderated_variances, root
from jaxstruct._colme.view import ETA, radius
from jaxstruct._core import PyTree, checks
from jaxstruct._core.checks import SIGMA

_FEW_DEGREES = 10  # of freedom, below which an estimate of σ may be far too low


class PeerCounts(NamedTuple):
    """For each agent, the sizes of its estimated and true classes, itself included."""

    kept: Array  # in its estimated class
    right: Array  # of those, in its true class
    possible: Array  # in its true class, and its neighbours if there is a graph


class Algorithm(PyTree):
    """The base class. Its own methods are those of the Local baseline.

    `sigma` is one number, one for each agent, or None if it is to be estimated.
    """

    sigma: Array | None
    delta: Array
    eta: Array
    radius_scale: Array

    has_prior: ClassVar[bool] = False  # if so, an agent with no sample has an estimate
    takes_features: ClassVar[bool] = False  # if so, they are a sample's first coordinates

    def sized(self, n_agents: int, dimension: int | None) -> "Algorithm":
        """Check the sizes, and fill in what depends on them. Runs outside `jit`."""
        return self

    def is_valid(self) -> Array:
        valid = checks.RADIUS_SCALE.holds(self.radius_scale) & checks.DELTA.holds(self.delta)
        return valid & ETA.holds(self.eta) & SIGMA.holds(self.resolution)

    @property
    def resolution(self) -> Array:
        """The least σ that rounding must not hide; 0 if none is known, and NaN if one is bad."""
        if self.sigma is None:
            return checks.floats(0)
        return jnp.where(SIGMA.holds(self.sigma), self.sigma, jnp.nan).min()

    def sigmas(self, local: Local) -> Array:
        """Return σ, or each agent's estimate of it, which for vectors is the largest."""
        if self.sigma is not None:
            return self.sigma
        variances = moderated_variances(local.squares, local.freedom)
        has_samples = jnp.broadcast_to(local.counts > 0, local.means.shape)
        between = jnp.nan_to_num(local.means.var(-1, where=has_samples, keepdims=True))
        variances += jnp.where(local.freedom.sum() < _FEW_DEGREES, between, 0)
        return root(jnp.atleast_2d(variances).max(0))

    def radius(self, n: ArrayLike, local: Local, events: int) -> Array:
        """Return each agent's radius at n samples. Each coordinate is tested at δ / d."""
        sigma, coordinates = (
            self.radius_scale * self.sigmas(local),
            len(jnp.atleast_2d(local.means)),
        )
        return radius(n, sigma=sigma, delta=self.delta, n_agents=events * coordinates)

    def needs_means(self) -> bool:
        return False

    def start(self, local: Local, means: Array | None) -> Any:
        """The memory before any sample. `means` is None unless `needs_means`."""
        return None

    def update(self, key: Array, memory: Any, local: Local, samples: Array) -> tuple[Any, Array]:
        """The memory and the estimates, once `local` includes this step's samples."""
        return memory, local.means

    def messages(self, memory: Any, time: Array, n_agents: int) -> Array:
        """The number of messages that an agent has received, on average."""
        return checks.floats(0)

    def peers(self, memory: Any) -> Array:
        raise checks.InputError("only ColME and its versions have peers")

    def count_peers(self, memory: Any, means: Array, class_sizes: Array) -> PeerCounts:
        alone = jnp.ones_like(class_sizes)
        return PeerCounts(alone, alone, class_sizes)


def checked_sigma(sigma: Any) -> Array | None:
    if sigma is None:
        return None
    if (array := SIGMA.check(sigma)).ndim > 1:
        raise checks.InputError("sigma must be one number, or one for each agent")
    return array


def expect_by_agent(name: str, value: Any, n_agents: int) -> None:
    if value is not None and value.ndim:
        checks.expect_shape(name, value, (n_agents,), "[agent]")
