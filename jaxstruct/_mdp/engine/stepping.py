"""The environment's steps under a fixed policy.

The step loop touches a few scalars only, so that XLA:CPU compiles it into one native loop. A
larger body falls back to one kernel launch per operation, and is many times slower.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import floats, random, rows
from jaxstruct._mdp.counts import Counts, frequencies, observed
from jaxstruct._mdp.model import MDP, unit_rewards
from jaxstruct._mdp.protocol import UNLIMITED, Plan
from jaxstruct._mdp.tables import to_unit

_WINDOW = 512  # steps whose random words are drawn at once


class Sampler(NamedTuple):
    """Draws an MDP's outcomes by comparing uniform uint32 words with integer thresholds."""

    successors: Array  # [S, A, W], likeliest first
    thresholds: Array  # [S·A·W] 2³² × the probability of this slot and those after it
    reward_thresholds: Array | None  # [S·A] 2³¹ × the chance of a Bernoulli reward
    rewards: Array | None  # [S, A, W] rewards by transition, rescaled to [0, 1]
    slots: int  # the number of outcomes that a word chooses from

    @staticmethod
    def of(mdp: MDP, random_actions: bool = False) -> "Sampler":
        """Build the tables. A word picks the last slot whose threshold exceeds it, or else slot 0.

        So the likeliest successor absorbs all rounding, and a slot of probability 0 is never drawn.
        With `random_actions`, a state's rows are joined into that of its first action, so the one
        word picks a uniform action and its outcome together.
        """

        def by_chance(table: Array) -> tuple[Array, Array]:
            return rows.sort_descending(mdp.probabilities, mdp.successors, table)

        chances, successors = by_chance(mdp.successors)
        if random_actions:
            chances = chances.reshape(mdp.n_states, 1, -1) / mdp.n_actions
        weights = jnp.round(chances.at[..., 0].set(0) * 2.0**32).astype(jnp.uint32)
        thresholds = lax.cumsum(weights, axis=2, reverse=True).ravel()
        means = jnp.round(unit_rewards(mdp).ravel() * 2.0**31).astype(jnp.uint32)
        paid = mdp.transition_rewards
        paid = None if paid is None else to_unit(by_chance(paid)[1], mdp.reward_range)
        slots = chances.shape[-1]
        return Sampler(successors, thresholds, means if mdp.bernoulli else None, paid, slots)

    def draw_reward(
        self, lookup: Callable[[Array, Array], Array], pair: Array, word: Array
    ) -> Array:
        """Return the Bernoulli reward, 0 or 1, that a word gives the pair with this index."""
        assert self.reward_thresholds is not None
        return (word >> 1 < lookup(self.reward_thresholds, pair)).astype(jnp.int32)


class Totals(NamedTuple):
    """The counts of a run so far, as integers in the sampler's layout."""

    time: Array
    transitions: Array  # [S·A·W]
    successes: Array | None  # [S·A] Bernoulli successes

    @staticmethod
    def empty(sampler: Sampler) -> "Totals":
        successes = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.int32), sampler.reward_thresholds)
        return Totals(jnp.int32(0), jnp.zeros(sampler.thresholds.shape, jnp.int32), successes)

    def counts(self, sampler: Sampler, rewards: Array, reward_range: Array) -> Counts:
        """Return the count table, in the units of `rewards` and `reward_range`."""
        transitions = self.transitions.reshape(sampler.successors.shape)
        visits = rows.total(transitions)
        low, high = reward_range
        if sampler.rewards is not None:
            shares = frequencies(transitions, visits)
            means = rows.total(shares * sampler.rewards)
            sums = visits * low + (high - low) * rows.total(transitions * sampler.rewards)
            variances = rows.total(shares * (sampler.rewards - means[..., None]) ** 2)
        elif self.successes is not None:
            paid = self.successes.reshape(visits.shape)
            sums = paid * high + (visits - paid) * low
            variances = floats(paid) * floats(visits - paid) / floats(jnp.maximum(visits, 1)) ** 2
        else:
            sums, variances = visits * rewards, jnp.zeros_like(rewards)
        variances *= (high - low) ** 2
        return observed(sampler.successors, transitions, sums, reward_range, variances)

    def visits(self, mdp: MDP) -> Array:
        return rows.total(self.transitions.reshape(mdp.successors.shape))

    def regret(self, sampler: Sampler, mdp: MDP, gain: Array) -> Array:
        """Compute the regret from the counts, since a float32 running sum would stop growing."""
        if sampler.rewards is not None:
            low, top = mdp.reward_range
            return (self.transitions * (gain - low - (top - low) * sampler.rewards.ravel())).sum()
        if self.successes is None:
            return (self.visits(mdp) * (gain - mdp.rewards)).sum()
        high = self.successes.sum(dtype=jnp.int32)
        shortfall = gain - mdp.reward_range
        return floats(self.time - high) * shortfall[0] + floats(high) * shortfall[1]


class PolicyTables(NamedTuple):
    """The current policy, as lookup tables for the step loop.

    A pair is named by the flat index of its row's first entry, unsigned: that takes a
    multiplication and a bounds check off the path from one step to the next.
    """

    pair_by_state: Array  # [S] the pair that the policy plays in each state
    next_pair: Array  # [S·A·W] the pair that the policy plays after each outcome
    classes: Array  # [S·A·W]


class Trajectory(NamedTuple):
    """The state of the step loop: the counts, the next pair and the budgets that are left."""

    totals: Totals
    pair: Array  # the next to be played
    class_budget: Array  # [S·A]
    pair_budget: Array  # [S·A·W]

    def state(self, sampler: Sampler) -> Array:
        return (self.pair // sampler.successors[0].size).astype(jnp.int32)


def begin_episode(
    sampler: Sampler, plan: Plan, totals: Totals, state: Array
) -> tuple[PolicyTables, Trajectory]:
    states, actions, width = sampler.successors.shape
    played = ((jnp.arange(states) * actions + plan.policy) * width).astype(jnp.uint32)
    classes = jnp.repeat(plan.budget.classes.astype(jnp.uint32), width)
    class_budget, pair_budget = (
        jnp.clip(budget, 1, UNLIMITED).astype(jnp.int32)
        for budget in (plan.budget.per_class, jnp.repeat(plan.budget.per_pair, width))
    )
    policy = PolicyTables(played, rows.take(played, sampler.successors).ravel(), classes)
    return policy, Trajectory(totals, played[state], class_budget, pair_budget)


def initial_state(sampler: Sampler, start: Array) -> tuple[PolicyTables, Trajectory]:
    """Return the initial state. Its budgets are zero, so the run starts by planning."""
    states, actions, width = sampler.successors.shape
    nothing = jnp.zeros(sampler.thresholds.shape, jnp.int32)
    policy = PolicyTables(jnp.zeros(states, jnp.uint32), *[nothing.astype(jnp.uint32)] * 2)
    pair = (start * actions * width).astype(jnp.uint32)
    return policy, Trajectory(Totals.empty(sampler), pair, nothing[: states * actions], nothing)


def _at(table: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def _add(table: Array, index: Array, amount: Array | int) -> Array:
    updated = _at(table, index) + amount
    return lax.dynamic_update_index_in_dim(table, updated, index, 0, allow_negative_indices=False)


def can_step(policy: PolicyTables, now: Trajectory, stop: Array) -> Array:
    class_budget = _at(now.class_budget, _at(policy.classes, now.pair))
    return (now.totals.time < stop) & (_at(now.pair_budget, now.pair) > 0) & (class_budget > 0)


def _outcome(sampler: Sampler, pair: Array, word: Array) -> Array:
    width, entry = sampler.slots, pair
    if width <= rows.NARROW:
        row = lax.dynamic_slice_in_dim(
            sampler.thresholds, entry, width, allow_negative_indices=False
        )
        return entry + (word < row[1:]).sum(dtype=jnp.uint32)
    while width > 1:  # a binary search, unrolled
        half = width // 2
        entry += jnp.where(word < _at(sampler.thresholds, entry + half), jnp.uint32(half), 0)
        width -= half
    return entry


def advance(
    key: Array, sampler: Sampler, policy: PolicyTables, start: Trajectory, stop: Array
) -> Trajectory:
    """Step until time `stop`, or until the next step would overspend a budget.

    Step t, counted from 0, uses the two words `random.bits(key, t, 0)`: one for the next state
    and one for the reward.
    """

    def window(now: Trajectory) -> Trajectory:
        first = now.totals.time
        last = jnp.minimum(stop, first + _WINDOW)
        times = first + jnp.arange(_WINDOW, dtype=jnp.int32)
        state_words, reward_words = random.bits(key, times, 0)

        def step(now: Trajectory) -> Trajectory:
            (time, transitions, successes), pair = now.totals, now.pair
            entry = _outcome(sampler, pair, _at(state_words, time - first))
            if successes is not None:
                number = lax.div(entry, jnp.uint32(sampler.successors.shape[-1]))
                paid = sampler.draw_reward(_at, number, _at(reward_words, time - first))
                successes = _add(successes, number, paid)
            return Trajectory(
                Totals(time + 1, _add(transitions, entry, 1), successes),
                _at(policy.next_pair, entry),
                _add(now.class_budget, _at(policy.classes, pair), -1),
                _add(now.pair_budget, pair, -1),
            )

        with jax.named_scope("step_loop"):  # a test finds it in the compiled program by this name
            return lax.while_loop(lambda now: can_step(policy, now, last), step, now)

    return lax.while_loop(lambda now: can_step(policy, now, stop), window, start)
