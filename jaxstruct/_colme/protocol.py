"""The interface that every estimation algorithm provides."""

from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme.local import Local
from jaxstruct._colme.noise import Noise, estimated_noise
from jaxstruct._colme.view import ETA, radius
from jaxstruct._core import checks
from jaxstruct._core.calls import Configurable
from jaxstruct._core.checks import SIGMA
from jaxstruct._runtime.lanes import warning_if_differentiated

Memory = TypeVar("Memory")
Tree = TypeVar("Tree")


class PeerCounts(NamedTuple):
    """For each agent, the sizes of its estimated and true classes, itself included."""

    kept: Array  # in its estimated class
    right: Array  # of those, in its true class
    possible: Array  # in its true class, and its neighbours if there is a graph


class Algorithm(Configurable, Generic[Memory]):
    """The base class. Its own methods are those of the Local baseline.

    `sigma` is one number, one for each agent, or None if it is to be estimated.
    """

    sigma: Array | None
    delta: Array
    eta: Array
    radius_scale: Array

    has_prior: ClassVar[bool] = False  # if so, an agent with no sample has an estimate
    takes_features: ClassVar[bool] = False  # if so, they are a sample's first coordinates

    def sized(self, n_agents: int, dimension: int | None) -> Self:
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

    def noise(self, local: Local) -> Noise:
        if self.sigma is None:
            return estimated_noise(local.squares, local.freedom)
        return Noise(self.sigma)

    def radius(self, n: ArrayLike, noise: Noise, events: int) -> Array:
        """Return each agent's radius β at n samples, with δ shared among so many events."""
        sigma = self.radius_scale * noise.sigma
        return noise.if_known(radius(n, sigma=sigma, delta=self.delta, n_agents=events))

    def needs_means(self) -> bool:
        return False

    def start(self, local: Local, means: Array | None) -> Memory | None:
        """The memory before any sample. `means` is None unless `needs_means`."""
        return None

    def update(
        self, key: Array, memory: Memory, local: Local, samples: Array
    ) -> tuple[Memory, Array]:
        """The memory and the estimates, once `local` includes this step's samples."""
        return memory, local.means

    def messages(self, memory: Memory, time: Array, n_agents: int) -> Array:
        """The number of messages that an agent has received, on average."""
        return checks.floats(0)

    def peers(self, memory: Memory) -> Array:
        raise checks.InputError("only ColME and its versions have peers")

    def count_peers(self, memory: Memory, means: Array, class_sizes: Array) -> PeerCounts:
        alone = jnp.ones_like(class_sizes)
        return PeerCounts(alone, alone, class_sizes)


def warning_of_steps(parameters: Tree) -> Tree:
    """Return the parameters of a hard test, and warn if a derivative is taken through them."""
    return warning_if_differentiated(
        parameters,
        "these estimates are step functions of delta and sigma, so autodiff gives 0; "
        "use jaxstruct.expected, or collaborative(temperature=...)",
    )


def checked_sigma(sigma: object) -> Array | None:
    if sigma is None:
        return None
    if (array := SIGMA.check(sigma)).ndim > 1:
        raise checks.InputError("sigma must be one number, or one for each agent")
    return array


def expect_by_agent(name: str, value: Array | None, n_agents: int) -> None:
    if value is not None and value.ndim:
        checks.expect_shape(name, value, (n_agents,), "[agent]")
