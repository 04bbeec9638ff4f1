"""The environment's steps under a fixed policy.

The step loop touches a few scalars only, so that XLA:CPU compiles it into one native loop. A
larger body falls back to one kernel launch per operation, and is many times slower. Each array
that it carries costs time too, so it reads one table and writes one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import PyTree, random, rows, static
from jaxstruct._mdp.engine.sampler import RANKS, Sampler, Totals, added, at
from jaxstruct._mdp.protocol import UNLIMITED, Budget

_WINDOW = 512  # steps whose random words are drawn at once
_UNROLLED = 4  # steps between tests of the budgets; more would not fit into a native loop

Lookup = Callable[[Array, Array], Array]


class Trajectory(NamedTuple):
    """The state of the step loop."""

    time: Array
    state: Array  # unsigned, which saves a bounds check
    # The [S·A·W] transition counts, any [S·A] Bernoulli successes, and then the budgets that are
    # left: [S·A] by class, and [S] for the pairs that the policy plays.
    counters: Array
    stage_visits: Array | None = None  # [stage·S·A], if the MDP is episodic

    @staticmethod
    def initial(sampler: Sampler, start: Array) -> "Trajectory":
        """Return the initial state. Its budgets are zero, so the run starts by planning."""
        states, actions, _ = sampler.successors.shape
        size = first_budget(sampler) + states * actions + states
        return Trajectory(jnp.int32(0), start.astype(jnp.uint32), jnp.zeros(size, jnp.int32))

    def totals(self, sampler: Sampler) -> Totals:
        shape, size = sampler.successors.shape, sampler.successors.size
        paid = self.counters[size : first_budget(sampler)]
        transitions = self.counters[:size].reshape(shape)
        return Totals(self.time, transitions, paid.reshape(shape[:2]) if paid.size else None)

    def with_budget(self, sampler: Sampler, actions: Array, budget: Budget) -> "Trajectory":
        own = rows.take(budget.per_pair.ravel(), _played(sampler, actions))
        left = [jnp.clip(x, 1, UNLIMITED).astype(jnp.int32) for x in (budget.per_class, own)]
        counters = lax.dynamic_update_slice_in_dim(
            self.counters, jnp.concatenate(left), first_budget(sampler), 0
        )
        return self._replace(counters=counters)


def first_budget(sampler: Sampler) -> int:
    paid = sampler.reward_thresholds
    return sampler.successors.size + (0 if paid is None else paid.size)


def _played(sampler: Sampler, actions: Array) -> Array:
    states, n_actions, _ = sampler.successors.shape
    return jnp.arange(states, dtype=jnp.int32) * n_actions + actions.astype(jnp.int32)


class Step(NamedTuple):
    entry: Array  # the index of the transition's count
    state: Array  # the next
    budgets: list[Array]  # the indices of those that it draws on


class PolicyTable(PyTree):
    """The current policy, as a lookup table with a row for each state.

    A row holds the indices of the played pair's `n_budgets` budgets and of its first transition
    count. If the sampler's rows are narrow, the pair's thresholds past the first and its successors
    follow. If it has `levels`, a state has a row for each rank instead, which ends with the index
    of the transition that this rank picks and the next state.
    """

    table: Array  # [S·ranks, column]; reshaped in the loop, it would count as read in full
    ranks: int = static(1)
    n_budgets: int = static(2)

    @staticmethod
    def of(sampler: Sampler, actions: Array, classes: Array, limits_pairs: bool) -> "PolicyTable":
        states, n_actions, width = sampler.successors.shape
        pairs, first = _played(sampler, actions)[:, None, None], first_budget(sampler)
        budgets = [first + rows.take(classes.astype(jnp.int32).ravel(), pairs)]
        if limits_pairs:
            budgets.append(first + states * n_actions + pairs // n_actions)
        if sampler.by_rank is not None:
            columns = [jnp.repeat(index, RANKS, axis=1) for index in budgets]
            columns.append(rows.take(sampler.by_rank, pairs.ravel()))
        else:
            columns = [*budgets, pairs * width]
            if sampler.slots <= rows.NARROW:
                entries = pairs * width + jnp.arange(sampler.slots, dtype=jnp.int32)
                columns.append(rows.take(sampler.thresholds, entries[..., 1:]))
                columns.append(rows.take(sampler.next_states, entries))
        table = jnp.dstack([column.astype(jnp.uint32) for column in columns])
        return PolicyTable(
            table=lax.collapse(table, 0, 2), ranks=table.shape[1], n_budgets=len(budgets)
        )

    def budgets(self, state: Array) -> list[Array]:
        row = at(self.table, state * self.ranks)
        return [row[number] for number in range(self.n_budgets)]

    def step(self, sampler: Sampler, lookup: Lookup, state: Array, draw: Array) -> Step:
        """Return the step from a state that one of the sampler's `draws` picks."""
        index = state if sampler.levels is None else state * RANKS + draw
        row = lookup(self.table, index)
        budgets = [row[..., number] for number in range(self.n_budgets)]
        entry, width = row[..., self.n_budgets], sampler.slots
        if sampler.levels is not None:
            return Step(entry, row[..., -1], budgets)
        if width <= rows.NARROW:
            state = row[..., -width]
            for slot in range(1, width):
                reached = draw < row[..., self.n_budgets + slot]
                entry += reached.astype(jnp.uint32)
                state = jnp.where(reached, row[..., slot - width], state)
            return Step(entry, state, budgets)
        entry = sampler.search(lookup, entry, draw)
        return Step(entry, lookup(sampler.next_states, entry), budgets)


def increments(
    sampler: Sampler, lookup: Lookup, step: Step, reward_word: Array
) -> list[tuple[Array, Array | int]]:
    """Return the counters that a step changes, and by how much."""
    changes: list[tuple[Array, Array | int]] = [(step.entry, 1), *((i, -1) for i in step.budgets)]
    if sampler.reward_thresholds is not None:
        pair = lax.div(step.entry, jnp.uint32(sampler.successors.shape[-1]))
        paid = reward_word >> 1 < lookup(sampler.reward_thresholds, pair)
        changes.append((sampler.successors.size + pair, paid.astype(jnp.int32)))
    return changes


def can_step(policy: PolicyTable, now: Trajectory, stop: Array) -> Array:
    allowed = now.time < stop
    for index in policy.budgets(now.state):
        allowed &= at(now.counters, index) > 0
    return allowed


def advance(
    key: Array, sampler: Sampler, policy: PolicyTable, start: Trajectory, stop: Array
) -> Trajectory:
    """Step until time `stop`, or until the next step would overspend a budget.

    Step t, counted from 0, uses the two words `random.bits(key, t, 0)`: one for the next state
    and one for the reward.
    """

    def window(now: Trajectory) -> Trajectory:
        first = now.time
        length = jnp.minimum(stop - first, _WINDOW).astype(jnp.uint32)
        state_words, reward_words = random.bits(key, first + jnp.arange(_WINDOW), 0)
        draws = sampler.draws(state_words)

        def steps(now: Trajectory, count: int, sign: int = 1) -> tuple[Trajectory, list[Array]]:
            """Take steps, or with a `sign` of −1 uncount them; return the budgets they used."""
            offset, state, counters, _ = now
            used: list[Array] = []
            own, words = (
                lax.dynamic_slice_in_dim(x, offset, count, allow_negative_indices=False)
                for x in (draws, reward_words)
            )
            for number in range(count):
                step = policy.step(sampler, at, state, own[number])
                for index, amount in increments(sampler, at, step, words[number]):
                    counters = added(counters, index, sign * amount)
                state, used = step.state, used + step.budgets
            return Trajectory(offset + count, state, counters), used

        now = now._replace(time=jnp.uint32(0))
        with jax.named_scope("step_loop"):  # a test finds them in the compiled program by this name
            if sampler.levels is not None and sampler.reward_thresholds is None:
                now = _unrolled(steps, now, length, _UNROLLED // policy.n_budgets)
            now = lax.while_loop(
                lambda now: can_step(policy, now, length), lambda now: steps(now, 1)[0], now
            )
        return now._replace(time=first + now.time.astype(jnp.int32))

    return lax.while_loop(lambda now: can_step(policy, now, stop), window, start)


def _unrolled(
    steps: Callable[..., tuple[Trajectory, list[Array]]], start: Trajectory, stop: Array, size: int
) -> Trajectory:
    """Take steps in groups, and test the budgets after each. Undo a group that overspent one."""
    State = tuple[Trajectory, Array, Array]  # also the state before the last group, and its test

    def group(state: State) -> State:
        after, used = steps(state[0], size)
        signs = functools.reduce(lax.bitwise_or, [at(after.counters, index) for index in used])
        return after, state[0].state, signs < 0

    def undo(state: State) -> State:
        now = Trajectory(state[0].time - size, state[1], state[0].counters)
        return now._replace(counters=steps(now, size, -1)[0].counters), now.state, jnp.bool_(False)

    state = start, start.state, jnp.bool_(False)
    state = lax.while_loop(lambda x: (x[0].time + size <= stop) & ~x[2], group, state)
    return lax.while_loop(lambda x: x[2], undo, state)[0]  # unlike a branch, this is one kernel
