"""Where a run is, and what it has counted, as integers in the sampler's layout."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import Compensated, floats, rows
from jaxstruct._mdp.counts import Counts, frequencies, observed, seen_first
from jaxstruct._mdp.engine.sampler import Sampler
from jaxstruct._mdp.episode_rule import UNLIMITED, Budget, could_overspend
from jaxstruct._mdp.ragged import RaggedCounts, RowSplit


class Trajectory(NamedTuple):
    """What changes at every step.

    Each array that a step loop carries costs time, so all the counters are one array. It holds the
    [S·A·W] transition counts, any [S·A] Bernoulli successes, the [S·A] steps left to each class,
    the [S·A] steps left to each pair, and the number of those budgets that are used up. Only an
    episodic MDP keeps that number up to date.
    """

    time: Array
    state: Array  # unsigned, which saves a bounds check
    counters: Array
    stage_visits: Array | None = None  # [stage·S·A], if the MDP is episodic

    @staticmethod
    def initial(sampler: Sampler, start: Array, episode_length: int | None) -> "Trajectory":
        """Return the start of a run. Its budgets are used up, so the run begins by planning."""
        pairs = sampler.successors[..., 0].size
        counters = jnp.zeros(pair_budgets(sampler) + pairs + 1, jnp.int32).at[-1].set(1)
        visits = None if episode_length is None else jnp.zeros(episode_length * pairs, jnp.int32)
        return Trajectory(jnp.int32(0), start.astype(jnp.uint32), counters, visits)

    def totals(self, sampler: Sampler) -> "Totals":
        shape, size = sampler.successors.shape, sampler.successors.size
        paid = self.counters[size : class_budgets(sampler)]
        transitions = self.counters[:size].reshape(shape)
        return Totals(self.time, transitions, paid.reshape(shape[:2]) if paid.size else None)

    def with_budget(self, sampler: Sampler, budget: Budget) -> "Trajectory":
        steps = [jnp.clip(x.ravel(), 1, UNLIMITED) for x in (budget.per_class, budget.per_pair)]
        budgets = jnp.concatenate([*steps, jnp.zeros(1, jnp.int32)], dtype=jnp.int32)
        counters = lax.dynamic_update_slice_in_dim(
            self.counters, budgets, class_budgets(sampler), 0
        )
        return self._replace(counters=counters)

    def is_episode_over(
        self, sampler: Sampler, policy: Array, classes: Array, episode_length: int | None
    ) -> Array:
        if episode_length is not None:
            return (self.counters[-1] > 0) & (lax.rem(self.time, jnp.int32(episode_length)) == 0)
        per_class = self.counters[class_budgets(sampler) : pair_budgets(sampler)]
        per_pair = self.counters[pair_budgets(sampler) : -1]
        state = self.state.astype(jnp.int32)
        return jnp.asarray(could_overspend(policy, state, classes, per_class, per_pair))


def class_budgets(sampler: Sampler) -> int:
    """Return where the classes' budgets begin among the counters."""
    paid = sampler.reward_thresholds
    return sampler.successors.size + (0 if paid is None else paid.size)


def pair_budgets(sampler: Sampler) -> int:
    states, actions, _ = sampler.successors.shape
    return class_budgets(sampler) + states * actions


class Step(NamedTuple):
    entry: Array  # the index of the transition's count
    state: Array  # the next
    budgets: list[Array]  # the indices of those that it draws on

    def increments(
        self, sampler: Sampler, lookup: Callable[[Array, Array], Array], reward_word: Array
    ) -> list[tuple[Array, Array | int]]:
        """Return the counters that this step changes, and by how much. A reward comes last."""
        changes: list[tuple[Array, Array | int]] = [(self.entry, 1)]
        changes += [(index, -1) for index in self.budgets]
        if sampler.reward_thresholds is not None:
            pair = lax.div(self.entry, jnp.uint32(sampler.successors.shape[-1]))
            paid = reward_word >> 1 < lookup(sampler.reward_thresholds, pair)
            changes.append((sampler.successors.size + pair, paid.astype(jnp.int32)))
        return changes


class Totals(NamedTuple):
    """The counts of a run so far."""

    time: Array
    transitions: Array  # [S, A, W]
    successes: Array | None  # [S, A] Bernoulli successes

    def visits(self, sampler: Sampler) -> Array:
        return sampler.total(lambda counts: counts, self.transitions)

    def counts(self, sampler: Sampler, rewards: Array, reward_range: Array) -> Counts:
        """Return the count table, in the units of `rewards` and `reward_range`."""
        sums, variances = self.reward_moments(sampler, rewards, reward_range)
        split, tables = sampler.split, (sampler.successors, self.transitions)
        if split is None:
            return observed(*tables, sums, reward_range, variances)
        narrow, wide = (seen_first(*map(part, tables)) for part in (split.narrow, split.wide))
        successors, transitions = map(split.join, narrow, wide)
        return Counts(
            successors=successors,
            transitions=transitions,
            reward_sums=sums,
            reward_range=reward_range,
            reward_variances=variances,
        )

    def ragged(self, sampler: Sampler, split: RowSplit, counts: Counts) -> RaggedCounts:
        """Return `counts` with its wide rows in a table of their own."""
        tables = sampler.successors, self.transitions
        successors, transitions = seen_first(*map(split.narrow, tables))
        narrow = {"successors": successors, "transitions": transitions.at[split.pairs].set(0)}
        return RaggedCounts(
            wide_pairs=split.pairs,
            wide_transitions=rows.densify(
                split.wide(sampler.successors), split.wide(self.transitions), len(successors)
            ),
            **vars(counts) | narrow,
        )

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
