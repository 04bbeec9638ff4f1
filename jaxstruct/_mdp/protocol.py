"""The interface between the engine and a learner."""

from typing import Any, ClassVar

from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, static
from jaxstruct._core.calls import Configurable
from jaxstruct._mdp.bellman import ConfidenceSet
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.episode_rule import Budget

# A pytree that a learner or a grouping keeps between calls. Only its owner knows its type.
Memory = Any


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
        transition_classes: [S, A] the true classes by transitions alone.
        coordinates: [S, d] those of the MDP, or else each state's number.
    """

    n_states: int = static(0)
    n_actions: int = static(0)
    episode_length: int | None = static(None)
    available: Array = None  # type: ignore[assignment]  # only one built by hand lacks it
    zero_reward: ArrayLike = 0.0
    classes: Array | None = None
    profiles: Array | None = None
    rewards: Array | None = None
    policy: Array | None = None
    transition_classes: Array | None = None
    coordinates: Array | None = None


class Plan(PyTree):
    """A learner's decision for one episode.

    Attributes:
        policy: [S] the integer action to take in each state, or [S, A] float probabilities. In an
            episodic MDP it may have a leading axis of stages. Its actions must be available. None
            gives the available actions equal chances.
        budget: When the episode ends, or None if it never does.
        gain: The gain that the learner's model predicts, on the [0, 1] scale, for the trace.
        converged: False if planning hit its cap; the engine counts such episodes.
        confidence: The set that the learner planned with, for the coverage check. That calls its
            method `contains(mdp)`.
    """

    policy: Array | None
    budget: Budget | None
    gain: ArrayLike = float("nan")
    converged: ArrayLike = True
    confidence: ConfidenceSet | None = None


class Learner(Configurable):
    """The base class of learners. A subclass is a frozen, keyword-only dataclass and a pytree.

    Its fields are traced, so a new value causes no new compilation. Declare a field that must be
    static with `dataclasses.field(metadata={"static": True})`. Its methods must be pure.

    `scales` says how `expected` may vary a float field: "probability" keeps it in (0, 1),
    "at_least_one" and "non_negative" keep it from 1 and 0 up, and "relative" keeps its sign.
    The default is "probability" for a field named delta and "relative" for any other.
    """

    scales: ClassVar[dict[str, str]] = {}

    def told(self) -> tuple[str, ...]:
        """Name the optional fields of the `Briefing` that the learner is to be told.

        Returns:
            Any of "classes", "transition_classes", "profiles", "rewards", "policy" and
            "coordinates". By default it is told none.
        """
        return ()

    def is_valid(self) -> ArrayLike:
        """Whether the traced parameters are usable. If not, the run is NaN and flagged."""
        return True

    def init(self, key: Array, briefing: Briefing) -> Memory:
        """Make the learner's memory. By default it has none.

        It may raise to refuse an MDP by its sizes, which are checked before the MDP is solved.

        Args:
            key: A random key.
            briefing: The MDP's sizes, and whatever `told` names.

        Returns:
            The memory for the first episode, a pytree of fixed shapes and dtypes.
        """
        return None

    def plan(self, key: Array, memory: Memory, counts: Counts) -> tuple[Plan, Memory]:
        """Decide the next episode. A subclass must define this.

        Args:
            key: A new random key.
            memory: What `init` or the last call returned.
            counts: All that has been seen, with rewards rescaled to [0, 1]. `counts.state` is the
                current state, and `counts.available` the [S, A] mask of actions.

        Returns:
            The plan, and the new memory.
        """
        raise NotImplementedError(f"{type(self).__name__} must define plan(key, memory, counts)")


class StepLearner(Learner):
    """The base class of learners that decide at every step. It is used wherever a `Learner` is.

    A subclass defines `init`, `act` and `observe` in place of `plan`. Its fields, `told`,
    `is_valid` and `scales` are as for a `Learner`.
    """

    def act(self, key: Array, memory: Memory, state: Array) -> ArrayLike:
        """Choose an action. A subclass must define this.

        Args:
            key: A new random key for each step.
            memory: What `init` or the last `observe` returned.
            state: The current state.

        Returns:
            An available action, as an integer.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act(key, memory, state)")

    def observe(
        self, memory: Memory, state: Array, action: Array, reward: Array, next_state: Array
    ) -> Memory:
        """Learn from a step. A subclass must define this.

        Args:
            memory: The memory before the step.
            state: The state in which the action was taken.
            action: The action.
            reward: What the step paid, rescaled to [0, 1].
            next_state: The state that followed.

        Returns:
            The new memory.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define observe(memory, state, action, reward, next_state)"
        )
