"""The grouping that pools the pairs whose moves look alike."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, static
from jaxstruct._core.calls import constructs
from jaxstruct._mdp import limits
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.episode_rule import Budget, unlimited
from jaxstruct._mdp.learners.grouping import Grouping
from jaxstruct._mdp.protocol import Briefing
from jaxstruct._mdp.structure.moves import CLASSES, MOVES, Moves, borrowed
from jaxstruct._mdp.structure.pooling import Estimate
from jaxstruct._mdp.structure.profiles import TRANSITIONS

BORROW, DEFAULT_BORROW = checks.non_negative("borrow"), 0.5


class LearnedMoves(Grouping):
    borrow: Array
    by: str = static(TRANSITIONS)

    scales: ClassVar[dict[str, str]] = {"borrow": "non_negative"}

    def told(self) -> tuple[str, ...]:
        return ("coordinates",)

    def is_valid(self) -> ArrayLike:
        return BORROW.holds(self.borrow)

    def init(self, key: Array, briefing: Briefing) -> tuple[Moves, Array]:
        assert briefing.coordinates is not None
        pairs, most = briefing.available.size, limits.ENTRIES // MOVES
        checks.within_limit("the number of state-action pairs whose moves are learned", pairs, most)
        labels = jnp.full(briefing.available.shape, CLASSES, jnp.int32)  # none has a class yet
        return Moves.none(briefing.coordinates, briefing.n_actions), labels

    def estimate(
        self, key: Array, memory: tuple[Moves, Array], counts: Counts, delta: ArrayLike
    ) -> tuple[Estimate, tuple[Moves, Array]]:
        estimate, moves, labels = borrowed(key, *memory, counts, self.borrow)
        return estimate, (moves, labels)

    def budget(self, counts: Counts, classes: Array, growth: ArrayLike) -> Budget:
        by_both = super().budget(counts, classes, growth)
        return dataclasses.replace(by_both, per_class=unlimited((classes.size,)))


@constructs(LearnedMoves)
def learned_moves(borrow: ArrayLike = DEFAULT_BORROW) -> Grouping:
    """The grouping of `c_frontier_moves`. It pools the pairs of an action that move alike.

    A move is a successor's coordinates less the state's. Before each episode, every visited pair
    draws a class by one sweep of Gibbs sampling, and borrows that class's counts of each move.
    Rewards and the episode rule use the pair's own counts. It is told only the coordinates.

    Args:
        borrow: A pair borrows at most this many times its own count for each classmate. Traced.
    """
    return LearnedMoves(borrow=BORROW.scalar(borrow))
