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
    r"""The grouping of `c_frontier_moves`. It pools the pairs of an action that move alike.

    A move is a successor's coordinates less the state's. Before each episode, all visited pairs
    draw a class at once, among the classes that their action had in the last episode. Leave a pair
    out, and let a class have $m$ members and the counts $c_j$ of each move, with the total $C$. For
    the pair's counts $x_j$, with the total $n$, that class has the weight

    $$m \, \frac{\Gamma(C + 1)}{\Gamma(C + 1 + n)}
    \prod_j \frac{\Gamma(c_j + 1/16 + x_j)}{\Gamma(c_j + 1/16)}.$$

    A new class has that weight at $m = 1$ and $c = 0$. The pair then adds the drawn class's $c$ to
    its own counts, scaled down to a total of at most `borrow`·m·n. So a pair that has hardly been
    tried borrows little, and is tried again. Moves that lead to no state are dropped. Rewards and
    the episode rule use the pair's own counts.

    Only pairs of one action share a class, so an action's number should mean the same in every
    state. `relabel` shuffles each state's actions. That costs a little where actions differ
    plainly, and all of the gain where they differ slightly, as the speeds of a queue do.

    Its cost is linear in the pairs, of which there may be 524,288. Its tables have fixed sizes:

    - Each action numbers 32 moves as it first sees them. A pair with a later move stays alone.
    - Each action has 16 classes. Beyond those, a pair that draws a new class stays alone for that
      episode.
    - A row holds 2 more successors than the counts' width W. Beyond those, the borrowed moves with
      the smallest counts are dropped.

    Args:
        borrow: A pair borrows at most this many times its own count for each classmate.

    Returns:
        A grouping that is told only the coordinates. The method is our own, and has no proof.
    """
    return LearnedMoves(borrow=BORROW.scalar(borrow))
