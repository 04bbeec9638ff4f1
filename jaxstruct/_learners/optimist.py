"""The optimistic learner: a grouping, a confidence set, EVI and the doubling rule."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, random
from jaxstruct._core.checks import floats
from jaxstruct._core.pytree import static
from jaxstruct._learners.confidence import L1Set
from jaxstruct._learners.evi import evi
from jaxstruct._learners.grouping import Grouping
from jaxstruct._learners.protocol import Briefing, Learner, Plan, doubling
from jaxstruct._mdp.counts import Counts
from jaxstruct._structure.pooling import Estimate

Memory = tuple[Briefing, Array]  # what the learner was told, and the last episode's values
SetRule = Callable[[Estimate, Array, Array, Array], L1Set]  # of estimate, time, δ and scale


class Optimist(Learner):
    delta: Array
    radius_scale: Array
    max_sweeps: Array
    grouping: Grouping
    confidence: SetRule = static(None)
    known_rewards: bool = static(False)

    def told(self) -> tuple[str, ...]:
        missing = (name for name in self.grouping.needs if name not in self.grouping.given())
        return (*missing, *["rewards"] * self.known_rewards)

    def is_valid(self) -> ArrayLike:
        return (
            checks.DELTA.holds(self.delta)
            & checks.RADIUS_SCALE.holds(self.radius_scale)
            & self.grouping.is_valid()
        )

    def init(self, key: Array, briefing: Briefing) -> Memory:
        given: dict = self.grouping.given()
        return dataclasses.replace(briefing, **given), jnp.zeros(briefing.n_states)

    def plan(self, key: Array, memory: Memory, counts: Counts) -> tuple[Plan, Memory]:
        (briefing, values), keys = memory, random.children(key, 2)
        time = floats(counts.visits.sum(dtype=jnp.int32) + 1)
        if briefing.rewards is not None:
            counts = dataclasses.replace(counts, reward_sums=counts.visits * briefing.rewards)
        estimate = self.grouping.estimate(keys[0], counts, briefing, self.delta)
        confidence = self.confidence(estimate, time, self.delta, self.radius_scale)
        if briefing.rewards is not None:
            confidence = dataclasses.replace(
                confidence, rewards=briefing.rewards, reward_radius=jnp.zeros_like(briefing.rewards)
            )
        best = evi(
            keys[1],
            confidence,
            values,
            tolerance=1 / jnp.sqrt(time),
            max_sweeps=self.max_sweeps,
        )
        plan = Plan(
            policy=best.policy,
            budget=doubling(counts, estimate.classes, per_pair=self.grouping.estimated),
            gain=best.gain,
            converged=best.converged,
            confidence=confidence,
        )
        return plan, (briefing, best.values)
