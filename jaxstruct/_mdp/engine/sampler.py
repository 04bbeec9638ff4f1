"""The tables from which a run draws its outcomes, and the counts that it keeps in their layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import Compensated, floats, rows
from jaxstruct._core.checks import is_traced
from jaxstruct._mdp.counts import Counts, frequencies, observed, seen_first
from jaxstruct._mdp.model import MDP, unit_rewards
from jaxstruct._mdp.ragged import RaggedCounts, RowSizes, RowSplit
from jaxstruct._mdp.rewards import to_unit

RANKS = 8  # the most outcomes that words can be sorted into beforehand
_CERTAIN = np.uint32(2**32 - 1)  # a threshold that exceeds every draw


def distinct_thresholds(mdp: MDP) -> Array | None:
    """Return the `Sampler`'s distinct thresholds, falling and padded with 0, if they are few.

    They are few whenever the MDP has few distinct profiles. A step then depends only on how many
    of them exceed its word, which can be counted for many words at once.
    """
    if is_traced(mdp.probabilities) or mdp.successors.shape[-1] > rows.NARROW:
        return None
    weights = np.round(np.sort(mdp.probabilities)[..., :-1] * 2.0**32).astype(np.uint32)
    levels = np.union1d(np.cumsum(weights, -1, dtype=np.uint32), np.zeros(1, np.uint32))[::-1]
    return jnp.asarray(np.pad(levels, (0, RANKS - len(levels)))) if len(levels) <= RANKS else None


def thresholds_of(chances: Array) -> Array:
    """Return 2³² × the probability of each slot and those after it.

    The first possible slot absorbs all rounding, and a slot of probability 0 is never drawn.
    """
    leading = jnp.arange(chances.shape[-1]) <= (chances > 0).argmax(-1, keepdims=True)
    weights = jnp.round(jnp.where(leading, 0, chances) * 2.0**32).astype(jnp.uint32)
    return jnp.where(leading, _CERTAIN, lax.cumsum(weights, chances.ndim - 1, reverse=True))


def at(table: Array, index: Array) -> Array:
    """Return `table[index]` for one index, in the form that XLA:CPU compiles best."""
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def added(table: Array, index: Array, amount: Array | int) -> Array:
    updated = at(table, index) + amount
    return lax.dynamic_update_index_in_dim(table, updated, index, 0, allow_negative_indices=False)


class Sampler(NamedTuple):
    """Draws an MDP's outcomes by comparing uniform uint32 words with integer thresholds."""

    successors: Array  # [S, A, W], likeliest first
    next_states: Array  # [S·A·W] the same, unsigned
    chances: Array  # [S, A, W]
    thresholds: Array  # [S·A·W] 2³² × the probability of this slot and those after it
    reward_thresholds: Array | None  # [S·A] 2³¹ × the chance of a Bernoulli reward
    rewards: Array | None  # [S, A, W] rewards by transition, rescaled to [0, 1]
    paid: Array | None  # the same in the MDP's units
    slots: int  # the number of outcomes that a word chooses from
    split: RowSplit | None
    levels: Array | None  # [RANKS] from `distinct_thresholds`
    by_rank: Array | None  # [S·A, RANKS, 2] the entry and the next state that each rank picks

    @staticmethod
    def of(
        mdp: MDP,
        random_actions: bool = False,
        sizes: RowSizes | None = None,
        levels: Array | None = None,
    ) -> "Sampler":
        """Build the tables. A word picks the last slot whose threshold exceeds it, or else slot 0.

        With `random_actions`, a state's rows are joined into that of its first action, so the one
        word picks a uniform available action and its outcome together.
        """

        def by_chance(table: Array) -> tuple[Array, Array]:
            return rows.sort_descending(mdp.probabilities, mdp.successors, table)

        chances, successors = by_chance(mdp.successors)
        drawn = chances
        if random_actions:
            shares = mdp.available[..., None] * chances
            drawn = shares.reshape(mdp.n_states, 1, -1) / mdp.available.sum(-1)[:, None, None]
        means = jnp.round(unit_rewards(mdp).ravel() * 2.0**31).astype(jnp.uint32)
        paid = jax.tree.map(lambda table: by_chance(table)[1], mdp.transition_rewards)
        thresholds = thresholds_of(drawn)
        levels, by_rank = None if random_actions else levels, None
        if levels is not None:  # a word of rank r is at least level r, and below those before it
            first = jnp.arange(0, successors.size, successors.shape[-1], dtype=jnp.int32)[:, None]
            passed = levels[:, None] < thresholds.reshape(first.size, 1, -1)[..., 1:]
            entries = first + passed.sum(-1, dtype=jnp.int32)
            by_rank = jnp.dstack([entries, rows.take(successors.ravel(), entries)])
        return Sampler(
            successors=successors,
            next_states=successors.ravel().astype(jnp.uint32),
            chances=chances,
            thresholds=thresholds.ravel(),
            reward_thresholds=means if mdp.bernoulli else None,
            rewards=None if paid is None else to_unit(paid, mdp.reward_range),
            paid=paid,
            slots=drawn.shape[-1],
            split=sizes and RowSplit.of(chances, sizes),
            levels=levels,
            by_rank=by_rank,
        )

    def draws(self, words: Array) -> Array:
        """Return what a step needs of each word: its rank among the `levels`, or else itself."""
        if self.levels is None:
            return jnp.minimum(words, _CERTAIN - 1)
        return rows.total((words[:, None] < self.levels[:-1]).astype(jnp.uint32))

    def outcome(self, pair: Array, draw: Array) -> tuple[Array, Array]:
        """Return the entry and the next state that one of the `draws` picks for a flat pair."""
        if self.by_rank is not None:
            row = lax.dynamic_slice(
                self.by_rank, (pair, draw, 0 * pair), (1, 1, 2), allow_negative_indices=False
            )
            return row[0, 0, 0].astype(jnp.uint32), row[0, 0, 1].astype(jnp.uint32)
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


class Totals(NamedTuple):
    """The counts of a run so far, as integers in the sampler's layout."""

    time: Array
    transitions: Array  # [S, A, W]
    successes: Array | None  # [S, A] Bernoulli successes

    def visits(self, sampler: Sampler) -> Array:
        return sampler.total(lambda counts: counts, self.transitions)

    def counts(
        self, sampler: Sampler, rewards: Array, reward_range: Array, ragged: bool = False
    ) -> Counts:
        """Return the count table, in the units of `rewards` and `reward_range`.

        With `ragged`, a sampler that splits its rows gives `RaggedCounts`.
        """
        sums, variances = self.reward_moments(sampler, rewards, reward_range)
        split, tables = sampler.split, (sampler.successors, self.transitions)
        if split is None:
            return observed(*tables, sums, reward_range, variances)
        successors, transitions = seen_first(*map(split.narrow, tables))
        fields: dict[str, Any] = {
            "reward_sums": sums,
            "reward_range": reward_range,
            "reward_variances": variances,
        }
        if ragged:
            return RaggedCounts(
                successors=successors,
                transitions=transitions.at[split.pairs].set(0),
                wide_pairs=split.pairs,
                wide_transitions=rows.densify(
                    split.wide(tables[0]), split.wide(tables[1]), len(successors)
                ),
                **fields,
            )
        wide = seen_first(*map(split.wide, tables))
        successors, transitions = map(split.join, (successors, transitions), wide)
        return Counts(successors=successors, transitions=transitions, **fields)

    def reward_moments(
        self, sampler: Sampler, rewards: Array, reward_range: Array
    ) -> tuple[Array, Array]:
        """Return the [S, A] sums and variances of the rewards received."""
        (low, high), visits = reward_range, self.visits(sampler)
        if sampler.rewards is not None:
            tables = self.transitions, sampler.rewards, visits[..., None]

            def mean_of(term: Callable[..., Array], *more: Array) -> Array:
                return sampler.total(
                    lambda counts, paid, n, *x: frequencies(counts, n[..., 0]) * term(paid, *x),
                    *tables,
                    *more,
                )

            means = mean_of(lambda paid: paid)
            sums = visits * low + (high - low) * sampler.total(jnp.multiply, *tables[:2])
            variances = mean_of(lambda paid, mean: (paid - mean) ** 2, means[..., None])
        elif self.successes is not None:
            paid = self.successes
            sums = paid * high + (visits - paid) * low
            variances = floats(paid) * floats(visits - paid) / floats(jnp.maximum(visits, 1)) ** 2
        else:
            sums, variances = visits * rewards, jnp.zeros_like(rewards)
        return sums, variances * (high - low) ** 2

    def regret(
        self, sampler: Sampler, rewards: Array, reward_range: Array, gain: Compensated
    ) -> Array:
        """Compute the regret from the counts, since a float32 running sum would stop growing."""

        def shortfall(paid: Array) -> Array:
            return (gain.high - paid) + gain.low

        if sampler.paid is not None:
            return (self.transitions.ravel() * shortfall(sampler.paid).ravel()).sum()
        if self.successes is None:
            return (self.visits(sampler) * shortfall(rewards)).sum()
        high, (of_low, of_high) = self.successes.sum(dtype=jnp.int32), shortfall(reward_range)
        return floats(self.time - high) * of_low + floats(high) * of_high
