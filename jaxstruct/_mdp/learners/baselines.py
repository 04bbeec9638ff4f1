"""Random play and optimal play, between which the other learners lie."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.partitions import singletons
from jaxstruct._mdp.protocol import UNLIMITED, Briefing, Budget, Learner, Plan


def random_play() -> Learner:
    """The baseline that takes a uniformly random available action at every step."""
    return RandomPlay()


def optimal_play() -> Learner:
    """The baseline that is told an optimal policy, and follows it."""
    return OptimalPlay()


class OptimalPlay(Learner):
    _plans_actions = True

    def told(self) -> tuple[str, ...]:
        return ("policy",)

    def init(self, key: Array, briefing: Briefing) -> Array | None:
        return briefing.policy

    def plan(self, key: Array, memory: Array, counts: Counts) -> tuple[Plan, Array]:
        return _endless_episode(memory, counts), memory


class RandomPlay(Learner):
    _acts_at_random: ClassVar[bool] = True
    _plans_actions = True

    def plan(self, key: Array, memory: None, counts: Counts) -> tuple[Plan, None]:
        return _endless_episode(counts.available.argmax(-1), counts), None


def _endless_episode(policy: Array, counts: Counts) -> Plan:
    steps = jnp.full_like(counts.visits, UNLIMITED)
    budget = Budget(classes=singletons(steps.shape), per_class=steps.ravel(), per_pair=steps)
    return Plan(policy=policy, budget=budget)
