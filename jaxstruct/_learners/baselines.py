"""The two ends of the scale."""

import jax.numpy as jnp
from jax import Array

from jaxstruct._learners.protocol import UNLIMITED, Briefing, Budget, Learner, Plan
from jaxstruct._mdp.counts import Counts


def random_play() -> Learner:
    """A fresh uniform action at every step."""
    return RandomPlay()


def optimal_play() -> Learner:
    """Is told an optimal policy, and follows it."""
    return OptimalPlay()


class OptimalPlay(Learner):
    def told(self) -> tuple[str, ...]:
        return ("policy",)

    def init(self, key: Array, briefing: Briefing) -> Array | None:
        return briefing.policy

    def plan(self, key: Array, memory: Array, counts: Counts) -> tuple[Plan, Array]:
        return _for_ever(memory, counts), memory


class RandomPlay(Learner):
    """The engine draws its actions, in place of the first action that it plans."""

    def plan(self, key: Array, memory: None, counts: Counts) -> tuple[Plan, None]:
        return _for_ever(jnp.zeros(counts.n_states, jnp.int32), counts), None


def _for_ever(policy: Array, counts: Counts) -> Plan:
    steps = jnp.full_like(counts.visits, UNLIMITED)
    pairs = jnp.arange(steps.size, dtype=jnp.int32).reshape(steps.shape)
    return Plan(
        policy=policy, budget=Budget(classes=pairs, per_class=steps.ravel(), per_pair=steps)
    )
