"""What the built-in algorithms share: every agent keeps the running mean of its own samples."""

from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme import limits
from jaxstruct._colme.classes import PeerCounts
from jaxstruct._colme.local import Local
from jaxstruct._colme.noise import Noise, estimated_noise
from jaxstruct._colme.protocol import Algorithm, expect_by_agent
from jaxstruct._colme.view import ETA, radius
from jaxstruct._core import checks, static
from jaxstruct._core.checks import SIGMA
from jaxstruct._core.offsets import Offset
from jaxstruct._runtime.lanes import warning_if_differentiated

Shared = TypeVar("Shared")
Tree = TypeVar("Tree")


class Knowledge(NamedTuple, Generic[Shared]):
    """The memory of a built-in algorithm."""

    local: Local  # what the agents know from their own samples
    shared: Shared  # and what they have from each other


class BuiltIn(Algorithm[Knowledge[Shared]]):
    """Keeps the local means. A subclass says in `start` and `update` how agents share them.

    `sigma` is one number, one for each agent, or None if it is to be estimated.
    """

    sigma: Array | None
    delta: Array
    eta: Array
    radius_scale: Array
    window: int | None = static(None)

    shift_invariant: ClassVar[bool] = True
    has_prior: ClassVar[bool] = False  # if so, an agent with no sample has an estimate
    takes_features: ClassVar[bool] = False  # if so, they are a sample's first coordinates

    def init(
        self, key: Array, n_agents: int, dimension: int | None = None, gaps: bool = True
    ) -> Knowledge[Shared]:
        widths = () if dimension is None else (dimension + self.takes_features,)
        algorithm = self.sized(n_agents, dimension)
        local = Local.blank((*widths, n_agents), gaps, self.window)
        return Knowledge(local, algorithm.start(local))

    def step(
        self, key: Array, memory: Knowledge[Shared], samples: Array
    ) -> tuple[Knowledge[Shared], Array]:
        samples = checks.floats(samples).T
        if samples.shape != memory.local.means.shape:
            raise checks.InputError(
                f"the samples have shape {list(samples.T.shape)}, but the memory is for "
                f"{list(memory.local.means.T.shape)}; pass on n_agents and dimension to init"
            )
        local = memory.local.plus(samples)
        shared, estimates = self.update(key, memory.shared, local, samples)
        if local.counts.ndim and not self.has_prior:
            estimates = jnp.where(local.counts > 0, estimates, jnp.nan)
        return Knowledge(local, shared), estimates.T

    def start(self, local: Local) -> Shared:
        raise NotImplementedError

    def update(
        self, key: Array, memory: Shared, local: Local, samples: Array
    ) -> tuple[Shared, Array]:
        """Return what is shared and the estimates, once `local` includes this step's samples."""
        raise NotImplementedError

    def sized(self, n_agents: int, dimension: int | None) -> Self:
        """Check the sizes, and fill in what depends on them, before anything is allocated."""
        expect_by_agent("sigma", self.sigma, n_agents)
        kept = (self.window or 0) * n_agents * (dimension or 1)
        checks.within_limit("window × agents × dimension", kept, limits.SAMPLES)
        return self

    def is_valid(self) -> Array:
        valid = checks.RADIUS_SCALE.holds(self.radius_scale) & checks.DELTA.holds(self.delta)
        return valid & ETA.holds(self.eta) & SIGMA.holds(traits(self).resolution)

    def with_offset(self, offset: Offset) -> Self:
        """Return the algorithm for samples from which this offset has been taken."""
        return self

    def needs_means(self) -> bool:
        """Whether it is an oracle, which must be `told` the true means."""
        return False

    def told(self, memory: Shared, means: Array) -> Shared:
        raise NotImplementedError

    def noise(self, local: Local) -> Noise:
        if self.sigma is None:
            return estimated_noise(local.squares, local.freedom)
        return Noise(self.sigma)

    def beta(self, n: ArrayLike, noise: Noise, events: int) -> Array:
        """Return each agent's radius β at n samples, with δ shared among so many events."""
        sigma = self.radius_scale * noise.sigma
        return noise.if_known(radius(n, sigma=sigma, delta=self.delta, n_agents=events))

    def count_peers(self, memory: Shared, means: Array, class_sizes: Array) -> PeerCounts:
        alone = jnp.ones_like(class_sizes)
        return PeerCounts(alone, alone, class_sizes)


class Alone(BuiltIn[None]):
    """The Local baseline: each agent's estimate is the mean of its own samples."""

    def start(self, local: Local) -> None:
        return None

    def update(self, key: Array, memory: None, local: Local, samples: Array) -> tuple[None, Array]:
        return None, local.means

    def messages(self, memory: Knowledge[None], time: Array) -> Array:
        return checks.floats(0)


class Traits(NamedTuple):
    """What a run reads from a built-in algorithm's fields. A user's fields mean nothing to it."""

    sigma: Array | None = None
    eta: ArrayLike = 0.0
    needs_means: bool = False
    has_prior: bool = False
    takes_features: bool = False

    @property
    def resolution(self) -> Array:
        """The least σ that rounding must not hide; 0 if none is known, and NaN if one is bad."""
        if self.sigma is None:
            return checks.floats(0)
        return jnp.where(SIGMA.holds(self.sigma), self.sigma, jnp.nan).min()


def traits(algorithm: object) -> Traits:
    if not isinstance(algorithm, BuiltIn):
        return Traits()
    return Traits(
        sigma=algorithm.sigma,
        eta=algorithm.eta,
        needs_means=algorithm.needs_means(),
        has_prior=algorithm.has_prior,
        takes_features=algorithm.takes_features,
    )


def expect_told(classes: Array | None) -> Array:
    if classes is None:
        raise checks.InputError(
            "the oracle must be given the agents' true means, which no other algorithm can pass on"
        )
    return classes


def warning_of_steps(parameters: Tree) -> Tree:
    """Return the parameters of a hard test, and warn if a derivative is taken through them."""
    return warning_if_differentiated(
        parameters,
        "these estimates are step functions of delta and sigma, so autodiff gives 0; "
        "use jaxstruct.expected, or collaborative(temperature=...)",
    )
