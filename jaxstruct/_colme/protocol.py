"""The interface between a run and an algorithm."""

from typing import ClassVar, Generic, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks
from jaxstruct._core.calls import Configurable
from jaxstruct._core.checks import SIGMA

Memory = TypeVar("Memory")


class Algorithm(Configurable, Generic[Memory]):
    """The base class of algorithms for mean estimation. A subclass defines `init` and `step`.

    A subclass is a frozen, keyword-only dataclass and a pytree, and its methods must be pure. Its
    fields are traced, so a new value causes no new compilation, and derivatives can be taken with
    respect to them. Declare a size, a string or a function with
    `dataclasses.field(metadata={"static": True})`. A field may hold another algorithm, whose `init`
    and `step` it then calls.

    It acts for all agents at once, and sees only their samples, never their true means. Its errors
    are measured from each agent's own true mean. An estimate of NaN has an infinite error, unless
    the agent has had no sample.

    Attributes:
        shift_invariant: Set this class attribute if adding a constant to all samples would add it
            to all estimates, and do nothing else. Samples that lie far from 0 then arrive less an
            offset, and keep their digits in float32. By default they arrive in your own units, and
            are refused if float32 would round them by a thousandth of their spread.
        scales: How `expected` may vary each float field, as for a `Learner`.

    Examples:
        >>> from jaxstruct import colme
        >>> class Smoothed(colme.Algorithm):
        ...     rate: float = 0.5
        ...
        ...     def init(self, key, n_agents):
        ...         return jnp.zeros(n_agents)
        ...
        ...     def step(self, key, memory, samples):
        ...         estimates = memory + self.rate * (samples - memory)
        ...         return estimates, estimates
        >>> colme.step(colme.init(Smoothed(), 2), [1.0, 3.0]).estimates.tolist()
        [0.5, 1.5]
    """

    shift_invariant: ClassVar[bool] = False
    scales: ClassVar[dict[str, str]] = {}

    def init(self, key: Array, n_agents: int) -> Memory:
        """Return the memory before any sample: a pytree of fixed shapes and dtypes.

        It may take two more parameters, which are then filled in by name. `dimension` is d if the
        samples are vectors, and otherwise None. `gaps` says whether a sample may be missing.

        Args:
            key: A random key.
            n_agents: The number of agents, as a Python integer.
        """
        raise NotImplementedError(f"{type(self).__name__} must define init(key, n_agents)")

    def step(self, key: Array, memory: Memory, samples: Array) -> tuple[Memory, Array]:
        """Return the new memory and each agent's estimate, in the shape of the samples.

        Args:
            key: A new random key at each step.
            memory: What `init` or the last step returned.
            samples: `[agent]` or `[agent, d]`, with NaN for an agent that has none at this step.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(key, memory, samples)")

    def is_valid(self) -> ArrayLike:
        """Optional: whether the fields are usable. If not, the run is refused, or NaN if traced."""
        return True

    def peers(self, memory: Memory) -> Array | None:
        """Optional: the `[peer, agent]` mask of the classes in `memory`; else precision is NaN."""
        return None

    def messages(self, memory: Memory, time: Array) -> ArrayLike:
        """Optional: how many messages an agent has received, on average; else NaN.

        Args:
            memory: What the last step returned.
            time: The number of steps taken.
        """
        return jnp.nan


def checked_sigma(sigma: object) -> Array | None:
    if sigma is None:
        return None
    if (array := SIGMA.check(sigma)).ndim > 1:
        raise checks.InputError("sigma must be one number, or one for each agent")
    return array


def expect_by_agent(name: str, value: Array | None, n_agents: int) -> None:
    if value is not None and value.ndim:
        checks.expect_shape(name, value, (n_agents,), "[agent]")
