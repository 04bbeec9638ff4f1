"""The model-based learner, which all the built-in ones that plan are instances of."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, random, static
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.learners.grouping import Grouping, NoPooling
from jaxstruct._mdp.learners.l1_sets import RaggedL1Set
from jaxstruct._mdp.learners.objectives import objective_for
from jaxstruct._mdp.protocol import (
    GROWTH,
    Briefing,
    Discounted,
    Learner,
    Plan,
    doubling,
    with_rewards,
)
from jaxstruct._mdp.radii import DEFAULT_DELTA
from jaxstruct._mdp.ragged import RaggedCounts
from jaxstruct._mdp.solvers.discounted import DISCOUNT
from jaxstruct._mdp.solvers.evi import MAX_SWEEPS
from jaxstruct._mdp.structure.pooling import Estimate


class _Memory(NamedTuple):
    rewards: Array | None  # the true means, if the learner is told them
    grouping: Any
    model: Any
    objective: Any


class Planner(Learner):
    """A learner that pools its counts, builds a model from them, and solves that for the objective.

    The objective is the MDP's: the return of an episode if it restarts, and otherwise the average
    or discounted reward. A subclass defines `model`. All the built-in learners that plan are
    Planners.

    Attributes:
        max_sweeps: The cap on value iteration in each episode.
        grouping: Decides whose samples are pooled; by default nobody's.
        growth: An episode ends once a count has grown by this share; 1 is doubling.
        discount: Multiplies the next state's value in planning. A subclass that declares a field
            of this name takes it over, and nothing is then discounted for it.
        known_rewards: Whether the true mean rewards replace the model's. Static.
    """

    max_sweeps: ArrayLike = MAX_SWEEPS
    grouping: Grouping = NoPooling()
    growth: ArrayLike = 1.0
    discount: ArrayLike = 1.0
    known_rewards: bool = static(False)

    scales: ClassVar[dict[str, str]] = {"discount": "probability"}
    _caps_values: ClassVar[bool] = False  # at the steps that are left in an episode

    def with_grouping(self, grouping: Grouping) -> Self:
        """Return the same learner with another grouping.

        >>> import jaxstruct as js
        >>> js.psrl().with_grouping(js.known_classes()).told()
        ('classes',)
        """
        checks.expect_type("grouping", grouping, Grouping, "like known_classes()")
        return dataclasses.replace(self, grouping=grouping)

    def init_model(self, key: Array, briefing: Briefing) -> Any:
        """Return tables that are computed once for a run, which `model` gets as `fixed`."""
        return None

    def model(self, key: Array, estimate: Estimate, fixed: Any, time: Array) -> Any:
        """Return a pytree for `evi`. If it has `contains`, it is the plan's confidence set."""
        raise NotImplementedError(f"{type(self).__name__} must define model")

    def told(self) -> tuple[str, ...]:
        return (*self.grouping.told(), "rewards") if self.known_rewards else self.grouping.told()

    def is_valid(self) -> ArrayLike:
        return GROWTH.holds(self.growth) & DISCOUNT.holds(self._discount) & self.grouping.is_valid()

    def init(self, key: Array, briefing: Briefing) -> _Memory:
        rewards = briefing.rewards if self.known_rewards else None
        pooling = self.grouping.init(random.child(key, 1), briefing)
        fixed = self.init_model(key, briefing)
        return _Memory(rewards, pooling, fixed, objective_for(briefing, self._caps_values))

    def plan(self, key: Array, memory: _Memory, counts: Counts) -> tuple[Plan, _Memory]:
        (rewards, pooling, fixed, objective), keys = memory, random.children(key, 3)
        time = checks.floats(counts.visits.sum(dtype=jnp.int32) + 1)
        if rewards is not None:
            counts = dataclasses.replace(counts, reward_sums=counts.visits * rewards)
        delta = getattr(self, "delta", DEFAULT_DELTA)
        estimate, pooling = self.grouping.estimate(keys[0], pooling, counts, delta)
        model = self.model(keys[2], objective.with_prior(estimate), fixed, time)
        if rewards is not None:
            model = with_rewards(model, rewards)
        if isinstance(counts, RaggedCounts):
            model = RaggedL1Set.of(model, counts)
        discounted = Discounted(model=model, discount=checks.floats(self._discount))
        best = objective.solve(keys[1], discounted, counts, time, self.max_sweeps)
        per_pair = self.grouping.per_pair
        plan = Plan(
            policy=best.policy,
            budget=doubling(counts, estimate.classes, per_pair=per_pair, growth=self.growth),
            gain=best.gain,
            converged=best.converged,
            confidence=model if hasattr(model, "contains") else None,
        )
        return plan, _Memory(rewards, pooling, fixed, best.objective)

    @property
    def _plans_actions(self) -> bool:
        return type(self).plan is Planner.plan

    @property
    def _discount(self) -> Any:
        return 1 if has_own_discount(self) else self.discount

    @property
    def _growth(self) -> Any:
        return self.growth

    def _check_size(self, n_states: int, n_actions: int) -> None:
        self.grouping._check_size(n_states, n_actions)


def has_own_discount(planner: Planner) -> bool:
    return planner.__dataclass_fields__["discount"] is not Planner.__dataclass_fields__["discount"]


def planner_fields(
    known_rewards: bool, growth: ArrayLike, max_sweeps: int, discount: ArrayLike
) -> dict[str, Any]:
    """Check the arguments that all the named learners share."""
    return {
        "max_sweeps": jnp.int32(checks.whole_number("max_sweeps", max_sweeps, 1, 2**31 - 1)),
        "growth": GROWTH.scalar(growth),
        "discount": DISCOUNT.scalar(discount),
        "known_rewards": bool(known_rewards),
    }
