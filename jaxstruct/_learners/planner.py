"""A model-based learner: a grouping, a model, value iteration and an episode rule."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, random
from jaxstruct._core.pytree import static
from jaxstruct._learners.evi import evi
from jaxstruct._learners.grouping import Grouping
from jaxstruct._learners.protocol import Briefing, Learner, Plan, doubling
from jaxstruct._mdp.counts import Counts
from jaxstruct._structure.pooling import Estimate

Memory = tuple[Briefing, Array]  # what the learner was told, and the last episode's values


class Planner(Learner):
    """A subclass turns pooled estimates into a model: a confidence set, or one drawn MDP."""

    max_sweeps: Array
    grouping: Grouping
    growth: Array
    known_rewards: bool = static(False)

    def model(self, key: Array, estimate: Estimate, briefing: Briefing, time: Array) -> Any:
        """A pytree for `evi`. If it has `contains`, it is the plan's confidence set."""
        raise NotImplementedError

    def risk(self) -> Array | None:
        """The δ for a grouping that clusters."""
        return None

    def check_size(self, n_states: int, n_actions: int) -> None:
        self.grouping.check_size(n_states, n_actions)

    def table_entries(self, n_states: int, n_actions: int) -> int:
        """The size of its largest table, where that outgrows the MDP's own."""
        return self.grouping.table_entries(n_states, n_actions)

    def told(self) -> tuple[str, ...]:
        missing = (name for name in self.grouping.needs if name not in self.grouping.given())
        return (*missing, *["rewards"] * self.known_rewards)

    def is_valid(self) -> ArrayLike:
        return checks.GROWTH.holds(self.growth) & self.grouping.is_valid()

    def init(self, key: Array, briefing: Briefing) -> Memory:
        given: dict = self.grouping.given()
        return dataclasses.replace(briefing, **given), jnp.zeros(briefing.n_states)

    def plan(self, key: Array, memory: Memory, counts: Counts) -> tuple[Plan, Memory]:
        (briefing, values), keys = memory, random.children(key, 3)
        time = checks.floats(counts.visits.sum(dtype=jnp.int32) + 1)
        if briefing.rewards is not None:
            counts = dataclasses.replace(counts, reward_sums=counts.visits * briefing.rewards)
        estimate = self.grouping.estimate(keys[0], counts, briefing, self.risk())
        model = self.model(keys[2], estimate, briefing, time)
        best = evi(keys[1], model, values, tolerance=1 / jnp.sqrt(time), max_sweeps=self.max_sweeps)
        per_pair = self.grouping.estimated
        plan = Plan(
            policy=best.policy,
            budget=doubling(counts, estimate.classes, per_pair=per_pair, growth=self.growth),
            gain=best.gain,
            converged=best.converged,
            confidence=model if hasattr(model, "contains") else None,
        )
        return plan, (briefing, best.values)


def shared_fields(
    grouping: Grouping, known_rewards: bool, growth: ArrayLike, max_sweeps: int
) -> dict[str, Any]:
    return {
        "max_sweeps": jnp.int32(checks.whole_number("max_sweeps", max_sweeps, 1, 2**31 - 1)),
        "grouping": grouping,
        "growth": checks.GROWTH.scalar(growth),
        "known_rewards": bool(known_rewards),
    }
