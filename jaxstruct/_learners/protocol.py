"""What the engine and a learner say to each other."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, limits, segments
from jaxstruct._core.pytree import PyTree, static
from jaxstruct._mdp.counts import Counts, one_table
from jaxstruct._mdp.model import MDP

UNLIMITED = 2**31 - 1


class ConfidenceSet(Protocol):
    """A pytree that stands for a set of MDPs, with rewards rescaled to [0, 1]."""

    def bellman(self) -> Callable[[Array], Array]:
        """The map from [S] values to the [S, A] largest r + p·values over the set."""

    def contains(self, mdp: MDP) -> Array:
        """Whether the set holds `mdp`."""


class Briefing(PyTree):
    """What a learner knows before its first step. What it did not ask for is None.

    Attributes:
        n_states: S. Static.
        n_actions: A. Static.
        classes: [S, A] the true classes.
        profiles: [S, A, W] the true profile mapping, its ties broken at random.
        rewards: [S, A] the true mean rewards, rescaled to [0, 1].
        policy: [S] an optimal policy.
    """

    n_states: int = static(0)
    n_actions: int = static(0)
    classes: Array | None = None
    profiles: Array | None = None
    rewards: Array | None = None
    policy: Array | None = None


class Budget(PyTree):
    """An episode ends before a step that would overspend its pair's or its class's budget.

    A budget below 1 counts as 1, so that every episode takes a step.

    Attributes:
        classes: [S, A] integer labels below S·A.
        per_class: [S·A] integer steps allowed, by label.
        per_pair: [S, A] integer steps allowed.
    """

    classes: Array
    per_class: Array
    per_pair: Array


def doubling(
    counts: Counts, classes: Any = None, *, per_pair: bool = False, growth: ArrayLike = 1.0
) -> Budget:
    """End an episode before any class's count would more than double.

    Without `classes`, each pair is its own. With `per_pair`, no pair's count may either. `growth`
    is the share by which a count may grow: 1 doubles it, and 0.25 multiplies it by 1.25.
    """
    growth = checks.GROWTH.scalar(growth)

    def allowed(count: Array) -> Array:
        scaled = jnp.minimum(growth * count, limits.HORIZON).astype(jnp.int32)
        return jnp.maximum(jnp.where(growth == 1, count, scaled), 1)  # float32 would round a count

    visits = one_table(counts).visits
    if classes is None:
        labels, totals = segments.singletons(visits.shape), visits.ravel()
    else:
        safe, valid = segments.labels_in_range(classes, visits.shape)
        labels, totals = jnp.where(valid, safe, -1), segments.by_label(visits, safe)
    own = allowed(visits) if per_pair else jnp.full_like(visits, UNLIMITED)
    return Budget(classes=labels, per_class=allowed(totals), per_pair=own)


class Plan(PyTree):
    """A learner's decision for one episode.

    Attributes:
        policy: [S] the integer action to take in each state.
        budget: When the episode ends.
        gain: The gain that the learner hopes for, on the [0, 1] scale, for the trace.
        converged: False if planning hit its cap; the engine counts such episodes.
        confidence: The set that the learner planned with, for the coverage check.
    """

    policy: Array
    budget: Budget
    gain: ArrayLike = float("nan")
    converged: ArrayLike = True
    confidence: ConfidenceSet | None = None


class Learner(PyTree):
    """The base class of learners. A subclass is a frozen, keyword-only dataclass and a pytree.

    Its fields are traced, so a new value causes no new compilation. Declare a field that must be
    static with `dataclasses.field(metadata={"static": True})`. Its methods must be pure.

    `scales` says how `expected` may vary a float field: "probability" keeps it in (0, 1),
    "at_least_one" and "non_negative" keep it from 1 and 0 up, and "relative" keeps its sign.
    The default is "probability" for a field named delta and "relative" for any other.
    """

    scales: ClassVar[dict[str, str]] = {}

    def told(self) -> tuple[str, ...]:
        """The oracle level: which of "classes", "profiles", "rewards" and "policy" it is told."""
        return ()

    def is_valid(self) -> ArrayLike:
        """Whether the traced parameters are usable. If not, the run is NaN and flagged."""
        return True

    def init(self, key: Array, briefing: Briefing) -> Any:
        """The memory for the first episode: a pytree whose shapes and dtypes never change."""
        return None

    def plan(self, key: Array, memory: Any, counts: Counts) -> tuple[Plan, Any]:
        """Decide the next episode from all that was seen, and return the new memory."""
        raise NotImplementedError(f"{type(self).__name__} must define plan(key, memory, counts)")
