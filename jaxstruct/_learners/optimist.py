"""The learner that plans for the best MDP in a confidence set."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks
from jaxstruct._core.pytree import static
from jaxstruct._learners.planner import Planner
from jaxstruct._learners.protocol import Briefing
from jaxstruct._structure.pooling import Estimate

# Of estimate, time, δ and scale. The set has the fields `rewards` and `reward_radius`.
SetRule = Callable[[Estimate, Array, Array, Array], Any]


class Optimist(Planner):
    delta: Array
    radius_scale: Array
    confidence: SetRule = static(None)

    def risk(self) -> Array:
        return self.delta

    def is_valid(self) -> ArrayLike:
        own = checks.DELTA.holds(self.delta) & checks.RADIUS_SCALE.holds(self.radius_scale)
        return own & super().is_valid()

    def model(self, key: Array, estimate: Estimate, briefing: Briefing, time: Array) -> Any:
        confidence = self.confidence(estimate, time, self.delta, self.radius_scale)
        if briefing.rewards is None:
            return confidence
        return with_rewards(confidence, briefing.rewards)


def with_rewards(confidence: Any, rewards: Array) -> Any:
    """The same transitions, with rewards known exactly."""
    return dataclasses.replace(confidence, rewards=rewards, reward_radius=jnp.zeros_like(rewards))
