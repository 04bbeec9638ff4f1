"""The interface between the engine and a learner."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, static
from jaxstruct._core.limits import HORIZON
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import Counts, checked_counts
from jaxstruct._mdp.model import MDP

UNLIMITED = 2**31 - 1
GROWTH = checks.positive("growth")


class ConfidenceSet(Protocol):
    """A pytree that stands for a set of MDPs, with rewards rescaled to [0, 1]."""

    def bellman(self) -> Callable[[Array], Array]:
        """The map from [S] values to the [S, A] largest r + p·values over the set."""

    def contains(self, mdp: MDP) -> Array:
        """Whether the set holds `mdp`."""


@dataclasses.dataclass(frozen=True)
class Backup:
    """A `bellman` map that takes the largest value too, which saves a kernel where it is known."""

    given_best: Callable[[Array, Any], Array]
    block: int = 8  # sweeps for each test of convergence, when runs are vectorised

    def __call__(self, values: Array) -> Array:
        return self.given_best(values, values.max())


class Discounted(PyTree):
    """A model in which the next state's value counts for `discount` times as much."""

    model: Any
    discount: Array

    def bellman(self) -> Callable[[Array], Array]:
        inner, discount = self.model.bellman(), self.discount
        if isinstance(inner, Backup):
            return Backup(
                lambda values, best: inner.given_best(discount * values, discount * best),
                inner.block,
            )
        return lambda values: inner(discount * values)


class Restricted(PyTree):
    """A model in which only the actions of an [S, A] mask can be taken."""

    model: Any
    mask: Array

    def bellman(self) -> Callable[[Array], Array]:
        def masked(q: Array) -> Array:
            return jnp.where(self.mask, q, -jnp.inf)

        inner = self.model.bellman()
        if isinstance(inner, Backup):
            return Backup(lambda values, best: masked(inner.given_best(values, best)), inner.block)
        return lambda values: masked(inner(values))


def restricted(model: Any, mask: Array | None) -> Any:
    return model if mask is None else Restricted(model=model, mask=mask)


def with_rewards(model: Any, rewards: Array) -> Any:
    """Return a model or a confidence set with the same transitions and exactly these rewards."""
    if hasattr(model, "reward_radius"):
        model = dataclasses.replace(model, reward_radius=jnp.zeros_like(rewards))
    return dataclasses.replace(model, rewards=rewards)


class Briefing(PyTree):
    """What a learner is told before its first step. Whatever it did not ask for is None.

    Attributes:
        n_states: S. Static.
        n_actions: A. Static.
        episode_length: The steps between restarts, or None if there are none. Static.
        available: [S, A] whether each action can be taken. Every learner is told this.
        zero_reward: Where the MDP's reward of 0 lies once rewards are rescaled to [0, 1], or the
            nearer end. Every learner is told this too.
        classes: [S, A] the true classes; −1 for an unavailable action.
        profiles: [S, A, W] the true profile mapping, its ties broken at random.
        rewards: [S, A] the true mean rewards, rescaled to [0, 1].
        policy: [S] an optimal policy; [stage, S] if there are restarts.
    """

    n_states: int = static(0)
    n_actions: int = static(0)
    episode_length: int | None = static(None)
    available: Array | None = None
    zero_reward: ArrayLike = 0.0
    classes: Array | None = None
    profiles: Array | None = None
    rewards: Array | None = None
    policy: Array | None = None


class Budget(PyTree):
    """An episode ends before a step that would overspend its pair's or its class's budget.

    A budget below 1 counts as 1, so that every episode takes a step. Under a policy of
    probabilities, it ends before a step that could overspend one. In an episodic MDP, it ends at
    the first restart after one is used up.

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
    growth = GROWTH.scalar(growth)

    def allowed(count: Array) -> Array:
        scaled = jnp.minimum(growth * count, HORIZON).astype(jnp.int32)
        return jnp.maximum(jnp.where(growth == 1, count, scaled), 1)  # float32 would round a count

    visits = checked_counts(counts).visits
    if classes is None:
        labels, totals = partitions.singletons(visits.shape), visits.ravel()
    else:
        safe, valid = partitions.labels_in_range(classes, visits.shape, counts.mask)
        labels, totals = jnp.where(valid, safe, -1), partitions.by_label(visits, safe)
    own = allowed(visits) if per_pair else jnp.full_like(visits, UNLIMITED)
    return Budget(classes=labels, per_class=allowed(totals), per_pair=own)


class Plan(PyTree):
    """A learner's decision for one episode.

    Attributes:
        policy: [S] the integer action to take in each state, or [S, A] float probabilities. In an
            episodic MDP it may have a leading axis of stages. Its actions must be available.
        budget: When the episode ends.
        gain: The gain that the learner's model predicts, on the [0, 1] scale, for the trace.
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
    _acts_at_random: ClassVar[bool] = False  # if so, the engine draws each action uniformly

    def told(self) -> tuple[str, ...]:
        """Name which of "classes", "profiles", "rewards" and "policy" it is to be told."""
        return ()

    def is_valid(self) -> ArrayLike:
        """Whether the traced parameters are usable. If not, the run is NaN and flagged."""
        return True

    def init(self, key: Array, briefing: Briefing) -> Any:
        """Return the memory for the first episode: a pytree of fixed shapes and dtypes."""
        return None

    def plan(self, key: Array, memory: Any, counts: Counts) -> tuple[Plan, Any]:
        """Decide the next episode from all that was seen, and return the new memory.

        `counts.state` is the current state.
        """
        raise NotImplementedError(f"{type(self).__name__} must define plan(key, memory, counts)")

    def _check_size(self, n_states: int, n_actions: int) -> None:
        """Refuse an MDP that does not suit this learner, before any long computation."""

    def _check_episodes(self, length: int | None) -> None:
        """Refuse an episode length, or the lack of one, that does not suit this learner."""

    @property
    def _limits_pairs(self) -> bool:
        """False if `Budget.per_pair` is always unlimited, which makes steps cheaper."""
        return True

    @property
    def _plans_actions(self) -> bool:
        """True if the policy is known to be [S] actions wherever there are no restarts."""
        return False

    @property
    def _plans_alike(self) -> bool:
        """True if equal counts give equal plans, but for ties. A team may then plan once."""
        return False

    @property
    def _discount(self) -> Any:
        """The discount that it is meant for, if known. Runs then report their discounted gaps."""
        return 1

    @property
    def _growth(self) -> Any:
        """The share by which a count grows in an episode, if known. It sizes the trace."""
        return 1

    @property
    def _reads_ragged_counts(self) -> bool:
        return False


class StepLearner(Learner):
    """The base class of learners that decide at every step. It is used wherever a `Learner` is.

    A subclass defines `init`, `act` and `observe` in place of `plan`. Its fields, `told`,
    `is_valid` and `scales` are as for a `Learner`.
    """

    def act(self, key: Array, memory: Any, state: Array) -> Any:
        """Return the action to take: an available one, as an integer. Each step has a new key."""
        raise NotImplementedError(f"{type(self).__name__} must define act(key, memory, state)")

    def observe(
        self, memory: Any, state: Array, action: Array, reward: Array, next_state: Array
    ) -> Any:
        """Return the memory after a step. The reward is rescaled to [0, 1]."""
        raise NotImplementedError(
            f"{type(self).__name__} must define observe(memory, state, action, reward, next_state)"
        )


def first_memory(learner: StepLearner, key: Array, briefing: Briefing) -> Any:
    """Call `init`, and fix the types of its Python numbers."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), learner.init(key, briefing))


def checked_action(learner: StepLearner, key: Array, memory: Any, state: Array) -> Array:
    action = learner.act(key, memory, state)
    if (
        isinstance(action, tuple)
        or jnp.shape(action)
        or not jnp.issubdtype(jnp.result_type(action), jnp.integer)
    ):
        raise checks.InputError(
            f"{type(learner).__name__}.act must return one integer action, and no memory"
        )
    return jnp.asarray(action).astype(jnp.int32)


def checked_memory(learner: StepLearner, memory: Any, *step: Array) -> Any:
    """Call `observe`, and refuse a memory of another form than before."""
    after = learner.observe(memory, *step)
    forms = [
        jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", x)
        for x in (memory, after)
    ]
    if forms[0] != forms[1]:
        raise checks.InputError(
            f"{type(learner).__name__}.observe must return a memory like that of init, {forms[0]}, "
            f"not {forms[1]}"
        )
    return after
