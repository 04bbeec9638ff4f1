"""The tables from which a run draws its outcomes."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import PyTree, rows, static
from jaxstruct._core.checks import is_traced
from jaxstruct._core.rows import at
from jaxstruct._mdp.model import MDP, unit_rewards
from jaxstruct._mdp.ragged import RowSizes, RowSplit
from jaxstruct._mdp.rewards import to_unit

Result = TypeVar("Result")
RANKS = 8  # the most outcomes that words can be sorted into beforehand
_CERTAIN = np.uint32(2**32 - 1)  # a threshold that exceeds every draw


def distinct_thresholds(mdp: MDP) -> Array:
    """Return the `Sampler`'s distinct thresholds, falling and padded with 0, if they are few.

    They are few whenever the MDP has few distinct profiles. A step then depends only on how many
    of them exceed its word, which can be counted for many words at once. If they are many or
    unknown, the last is not 0. The shape is the same either way, and so is the compiled program.
    """
    levels = np.ones(RANKS, np.uint32)
    if not is_traced(mdp.probabilities) and mdp.successors.shape[-1] <= rows.NARROW:
        weights = np.round(np.sort(mdp.probabilities)[..., :-1] * 2.0**32).astype(np.uint32)
        found = np.union1d(np.cumsum(weights, -1, dtype=np.uint32), np.zeros(1, np.uint32))[::-1]
        if len(found) <= RANKS:
            levels = np.pad(found, (0, RANKS - len(found)))
    return jax.device_put(levels)


def thresholds_of(chances: Array) -> Array:
    """Return 2³² × the probability of each slot and those after it.

    The first possible slot absorbs all rounding, and a slot of probability 0 is never drawn.
    """
    leading = jnp.arange(chances.shape[-1]) <= (chances > 0).argmax(-1, keepdims=True)
    weights = jnp.round(jnp.where(leading, 0, chances) * 2.0**32).astype(jnp.uint32)
    return jnp.where(leading, _CERTAIN, lax.cumsum(weights, chances.ndim - 1, reverse=True))


class Sampler(PyTree):
    """Draws an MDP's outcomes by comparing uniform uint32 words with integer thresholds.

    A word picks the last slot whose threshold exceeds it, or else slot 0.
    """

    successors: Array  # [S, A, W], likeliest first
    chances: Array  # [S, A, W]
    next_states: Array  # [S·A·W] the successors, unsigned
    thresholds: Array  # [S·A·W] 2³² × the probability of this slot and those after it
    reward_thresholds: Array | None  # [S·A] 2³¹ × the chance of a Bernoulli reward
    rewards: Array | None  # [S, A, W] rewards by transition, rescaled to [0, 1]
    paid: Array | None  # the same in the MDP's units
    split: RowSplit | None
    levels: Array | None  # [RANKS] from `distinct_thresholds`, unless the rows are wide
    by_rank: Array | None  # [S·A, RANKS, 2] the entry and the next state that each rank picks
    draws_actions: bool = static(False)

    @staticmethod
    def of(mdp: MDP, levels: Array | None, sizes: RowSizes | None = None) -> "Sampler":
        def by_chance(table: Array) -> tuple[Array, Array]:
            return rows.sort_descending(mdp.probabilities, mdp.successors, table)

        chances, successors = by_chance(mdp.successors)
        means = jnp.round(unit_rewards(mdp).ravel() * 2.0**31).astype(jnp.uint32)
        paid = jax.tree.map(lambda table: by_chance(table)[1], mdp.transition_rewards)
        thresholds, width = thresholds_of(chances), successors.shape[-1]
        levels, by_rank = levels if width <= rows.NARROW else None, None
        if levels is not None:  # a word of rank r is at least level r, and below those before it
            first = jnp.arange(0, successors.size, width, dtype=jnp.int32)[:, None]
            passed = levels[:, None] < thresholds.reshape(first.size, 1, -1)[..., 1:]
            entries = first + passed.sum(-1, dtype=jnp.int32)
            by_rank = jnp.dstack([entries, rows.take(successors.ravel(), entries)])
        return Sampler(
            successors=successors,
            chances=chances,
            next_states=successors.ravel().astype(jnp.uint32),
            thresholds=thresholds.ravel(),
            reward_thresholds=means if mdp.bernoulli else None,
            rewards=None if paid is None else to_unit(paid, mdp.reward_range),
            paid=paid,
            split=sizes and RowSplit.of(chances, sizes),
            levels=levels,
            by_rank=by_rank,
        )

    def drawing_actions(self, available: Array) -> "Sampler":
        """Join each state's rows into that of its first action.

        One word then picks a uniform available action and its outcome together.
        """
        shares = (available[..., None] * self.chances).reshape(len(available), 1, -1)
        thresholds = thresholds_of(shares / available.sum(-1)[:, None, None]).ravel()
        return dataclasses.replace(self.unranked(), thresholds=thresholds, draws_actions=True)

    @property
    def slots(self) -> int:
        """The number of outcomes that a word chooses from."""
        _, actions, width = self.successors.shape
        return width * actions if self.draws_actions else width

    def unranked(self) -> "Sampler":
        return dataclasses.replace(self, levels=None, by_rank=None)

    def in_fastest_form(self, use: Callable[["Sampler"], Result]) -> Result:
        """Call `use` with this sampler if its words can be ranked, and otherwise `unranked`."""
        if self.levels is None:
            return use(self)
        return lax.cond(
            self.levels.ravel()[-1] == 0, lambda: use(self), lambda: use(self.unranked())
        )

    def draws(self, words: Array) -> Array:
        """Return what a step needs of each word: its rank among the `levels`, or else itself."""
        if self.levels is None:
            return jnp.minimum(words, _CERTAIN - 1)
        return rows.total((words[:, None] < self.levels[:-1]).astype(jnp.uint32))

    def outcome(self, pair: Array, draw: Array) -> tuple[Array, Array]:
        """Return the entry and the next state that an unranked draw picks for a flat pair."""
        first = entry = pair * self.slots
        if self.slots <= rows.NARROW:
            for slot in range(1, self.slots):
                entry += (draw < at(self.thresholds, first + slot)).astype(jnp.uint32)
        else:
            entry = self.search(at, entry, draw)
        return entry, at(self.next_states, entry)

    def search(self, lookup: Callable[[Array, Array], Array], entry: Array, draw: Array) -> Array:
        """Return the entry that a draw picks in the row that begins at `entry`, by bisection."""
        width = self.slots
        while width > 1:
            half = width // 2
            entry += jnp.where(draw < lookup(self.thresholds, entry + half), jnp.uint32(half), 0)
            width -= half
        return entry

    def total(self, term: Callable[..., Array], *tables: Array) -> Array:
        """Return [S, A] each row's sum of `term(*tables)`, which must be 0 in the padding."""
        if self.split is None:
            return rows.total(term(*tables))
        narrow, wide = (
            rows.total(term(*map(part, tables))) for part in (self.split.narrow, self.split.wide)
        )
        return narrow.at[self.split.pairs].set(wide[:, 0])
