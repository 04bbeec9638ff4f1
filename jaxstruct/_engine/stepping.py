"""The environment's steps under a fixed policy.

The step loop touches a few scalars only, so that XLA:CPU compiles it into one native loop. A
larger body falls back to one kernel launch per operation, and is many times slower.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import random, rows
from jaxstruct._core.checks import floats
from jaxstruct._learners.protocol import UNLIMITED, Plan
from jaxstruct._mdp.counts import Counts, frequencies, observed
from jaxstruct._mdp.model import MDP, unit_rewards
from jaxstruct._mdp.tables import to_unit

_WINDOW = 512  # steps whose random words are drawn at once


class Sampler(NamedTuple):
    """An MDP as integer thresholds on uniform uint32 words."""

    successors: Array  # [S, A, W], likeliest first
    tails: Array  # [S·A·W] 2³² × the probability of this slot and those after it
    pays: Array | None  # [S·A] 2³¹ × the chance of a Bernoulli reward
    rewards: Array | None  # [S, A, W] rewards by transition, rescaled to [0, 1]
    slots: int  # how many a word chooses from

    @staticmethod
    def of(mdp: MDP, random_actions: bool = False) -> "Sampler":
        """A word picks the last slot whose tail exceeds it, or else slot 0.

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
        pays = jnp.round(unit_rewards(mdp).ravel() * 2.0**31).astype(jnp.uint32)
        return Sampler(
            successors=successors,
            tails=lax.cumsum(weights, axis=2, reverse=True).ravel(),
            pays=pays if mdp.bernoulli else None,
            rewards=jax.tree.map(
                lambda paid: to_unit(by_chance(paid)[1], mdp.reward_range), mdp.transition_rewards
            ),
            slots=chances.shape[-1],
        )

    def is_paid(self, lookup: Callable[[Array, Array], Array], pair: Array, word: Array) -> Array:
        """1 if the word wins the Bernoulli reward of the pair with this flat index, else 0."""
        assert self.pays is not None
        return (word >> 1 < lookup(self.pays, pair)).astype(jnp.int32)


class Tally(NamedTuple):
    """All that has happened so far, in integers and in the sampler's layout."""

    time: Array
    transitions: Array  # [S·A·W]
    payments: Array | None  # [S·A] Bernoulli successes

    @staticmethod
    def empty(sampler: Sampler) -> "Tally":
        payments = None if sampler.pays is None else jnp.zeros(sampler.pays.shape, jnp.int32)
        return Tally(jnp.int32(0), jnp.zeros(sampler.tails.shape, jnp.int32), payments)

    def counts(self, sampler: Sampler, rewards: Array, reward_range: Array) -> Counts:
        """The count table, in the units of `rewards` and `reward_range`."""
        transitions = self.transitions.reshape(sampler.successors.shape)
        visits = rows.total(transitions)
        low, high = reward_range
        if sampler.rewards is not None:
            shares = frequencies(transitions, visits)
            means = rows.total(shares * sampler.rewards)
            sums = visits * low + (high - low) * rows.total(transitions * sampler.rewards)
            variances = rows.total(shares * (sampler.rewards - means[..., None]) ** 2)
        elif self.payments is not None:
            paid = self.payments.reshape(visits.shape)
            sums = paid * high + (visits - paid) * low
            variances = floats(paid) * floats(visits - paid) / floats(jnp.maximum(visits, 1)) ** 2
        else:
            sums, variances = visits * rewards, jnp.zeros_like(rewards)
        variances *= (high - low) ** 2
        return observed(sampler.successors, transitions, sums, reward_range, variances)

    def visits(self, mdp: MDP) -> Array:
        return rows.total(self.transitions.reshape(mdp.successors.shape))

    def regret(self, sampler: Sampler, mdp: MDP, gain: Array) -> Array:
        """From counts, since a float32 running sum would stop growing."""
        if sampler.rewards is not None:
            low, top = mdp.reward_range
            return (self.transitions * (gain - low - (top - low) * sampler.rewards.ravel())).sum()
        if self.payments is None:
            return (self.visits(mdp) * (gain - mdp.rewards)).sum()
        high = self.payments.sum(dtype=jnp.int32)
        shortfall = gain - mdp.reward_range
        return floats(self.time - high) * shortfall[0] + floats(high) * shortfall[1]


class Route(NamedTuple):
    """What stays fixed during an episode.

    A pair is named by the flat index of its row's first entry, unsigned: that takes a
    multiplication and a bounds check off the path from one step to the next.
    """

    played: Array  # [S] the pair that the policy plays in each state
    next_pair: Array  # [S·A·W] the pair that the policy plays after each outcome
    classes: Array  # [S·A·W]


class Walk(NamedTuple):
    """What changes during an episode."""

    tally: Tally
    pair: Array  # the next to be played
    class_left: Array  # [S·A]
    pair_left: Array  # [S·A·W]

    def state(self, sampler: Sampler) -> Array:
        return (self.pair // sampler.successors[0].size).astype(jnp.int32)


def begin(sampler: Sampler, plan: Plan, tally: Tally, state: Array) -> tuple[Route, Walk]:
    states, actions, width = sampler.successors.shape
    played = ((jnp.arange(states) * actions + plan.policy) * width).astype(jnp.uint32)
    classes = jnp.repeat(plan.budget.classes.astype(jnp.uint32), width)
    class_left, pair_left = (
        jnp.clip(budget, 1, UNLIMITED).astype(jnp.int32)
        for budget in (plan.budget.per_class, jnp.repeat(plan.budget.per_pair, width))
    )
    route = Route(played, rows.take(played, sampler.successors).ravel(), classes)
    return route, Walk(tally, played[state], class_left, pair_left)


def before_any_plan(sampler: Sampler, start: Array) -> tuple[Route, Walk]:
    """A walk with no budget left, so that the first thing to happen is a plan."""
    states, actions, width = sampler.successors.shape
    nothing = jnp.zeros(sampler.tails.shape, jnp.int32)
    route = Route(jnp.zeros(states, jnp.uint32), *[nothing.astype(jnp.uint32)] * 2)
    pair = (start * actions * width).astype(jnp.uint32)
    return route, Walk(Tally.empty(sampler), pair, nothing[: states * actions], nothing)


def _at(table: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def _add(table: Array, index: Array, amount: Array | int) -> Array:
    updated = _at(table, index) + amount
    return lax.dynamic_update_index_in_dim(table, updated, index, 0, allow_negative_indices=False)


def can_step(route: Route, walk: Walk, stop: Array) -> Array:
    return (
        (walk.tally.time < stop)
        & (_at(walk.pair_left, walk.pair) > 0)
        & (_at(walk.class_left, _at(route.classes, walk.pair)) > 0)
    )


def _outcome(sampler: Sampler, pair: Array, word: Array) -> Array:
    width, entry = sampler.slots, pair
    if width <= rows.NARROW:
        row = lax.dynamic_slice_in_dim(sampler.tails, entry, width, allow_negative_indices=False)
        return entry + (word < row[1:]).sum(dtype=jnp.uint32)
    while width > 1:  # a binary search, unrolled
        half = width // 2
        entry += jnp.where(word < _at(sampler.tails, entry + half), jnp.uint32(half), 0)
        width -= half
    return entry


def advance(key: Array, sampler: Sampler, route: Route, walk: Walk, stop: Array) -> Walk:
    """Step until time `stop`, or until the next step would overspend a budget.

    Step t, counted from 0, uses the two words `random.bits(key, t, 0)`: one for the next state
    and one for the reward.
    """

    def window(walk: Walk) -> Walk:
        first = walk.tally.time
        moves, coins = random.bits(key, first + jnp.arange(_WINDOW, dtype=jnp.int32), 0)
        last = jnp.minimum(stop, first + _WINDOW)

        def step(walk: Walk) -> Walk:
            (time, transitions, payments), pair = walk.tally, walk.pair
            entry = _outcome(sampler, pair, _at(moves, time - first))
            if payments is not None:
                number = lax.div(entry, jnp.uint32(sampler.successors.shape[-1]))
                paid = sampler.is_paid(_at, number, _at(coins, time - first))
                payments = _add(payments, number, paid)
            return Walk(
                Tally(time + 1, _add(transitions, entry, 1), payments),
                _at(route.next_pair, entry),
                _add(walk.class_left, _at(route.classes, pair), -1),
                _add(walk.pair_left, pair, -1),
            )

        return lax.while_loop(lambda walk: can_step(route, walk, last), step, walk)

    return lax.while_loop(lambda walk: can_step(route, walk, stop), window, walk)
