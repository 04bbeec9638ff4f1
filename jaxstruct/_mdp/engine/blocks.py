"""Takes a block of steps with no loop in it, for devices on which loop iterations are slow."""

import jax.numpy as jnp
from jax import Array

from jaxstruct._core import random, rows
from jaxstruct._mdp.engine.stepping import PolicyTables, Sampler, Totals, Trajectory

# Composing maps costs S operations a step and the budget test one per step of the block, so blocks
# are moderate, and large MDPs take a short chain of dependent lookups instead.
_COMPOSED_STEPS, _CHAINED_STEPS = 128, 16
_COMPOSED_ENTRIES = 512  # the most states × successors for which maps are composed
WORKING_BYTES = 4 * _COMPOSED_STEPS * _COMPOSED_ENTRIES // 2  # about, for one lane


def advance(
    key: Array, sampler: Sampler, policy: PolicyTables, now: Trajectory, stop: Array
) -> Trajectory:
    """As `stepping.advance`, with the same random words, but for at most one block of steps."""
    states, _, width = sampler.successors.shape
    compose = states * sampler.slots <= _COMPOSED_ENTRIES
    offset = jnp.arange(_COMPOSED_STEPS if compose else _CHAINED_STEPS, dtype=jnp.int32)
    time, transitions, successes = now.totals
    state_words, reward_words = random.bits(key, time + offset, 0)

    def outcome(pair: Array, word: Array) -> Array:
        thresholds = rows.take(
            sampler.thresholds, pair[..., None] + jnp.arange(sampler.slots, dtype=jnp.uint32)
        )
        return pair + (word[..., None] < thresholds[..., 1:]).sum(-1, dtype=jnp.uint32)

    # Roll the path forward as though no budget ran out.
    if compose:
        maps = rows.take(
            sampler.successors.ravel(), outcome(policy.pair_by_state, state_words[:, None])
        )
        pairs = rows.take(policy.pair_by_state, _path(maps, now.state(sampler)))
    else:
        chain = [now.pair]
        for word in jnp.unstack(state_words[:-1]):
            chain.append(rows.take(policy.next_pair, outcome(chain[-1], word)))
        pairs = jnp.stack(chain)
    entries, classes = outcome(pairs, state_words), rows.take(policy.classes, pairs)

    def within_budget(labels: Array, left: Array) -> Array:
        spent = ((labels == labels[:, None]) & (offset < offset[:, None])).sum(1, dtype=jnp.int32)
        return spent < rows.take(left, labels)

    allowed = within_budget(pairs, now.pair_budget) & within_budget(classes, now.class_budget)
    length = jnp.where(allowed & (offset < stop - time), offset.size, offset).min()
    taken = (offset < length).astype(jnp.int32)
    if successes is not None:
        numbers = entries // width
        rewards = sampler.draw_reward(rows.take, numbers, reward_words)
        successes = successes.at[numbers].add(jnp.where(offset < length, rewards, 0))
    return Trajectory(
        totals=Totals(time + length, transitions.at[entries].add(taken), successes),
        pair=jnp.append(now.pair, rows.take(policy.next_pair, entries))[length],
        class_budget=now.class_budget.at[classes].add(-taken),
        pair_budget=now.pair_budget.at[pairs].add(-taken),
    )


def _path(maps: Array, first: Array) -> Array:
    """Return the state before each step, given each step's [S] map from state to next state.

    Neighbouring maps are composed, the path through those is found in the same way, and the states
    in between are filled in: logarithmic depth for a number of steps that is a power of two.
    """
    if len(maps) == 1:
        return first[None]
    early, late = maps[::2], maps[1::2]
    even = _path(jnp.take_along_axis(late, early, axis=1, mode="promise_in_bounds"), first)
    odd = jnp.take_along_axis(early, even[:, None], axis=1, mode="promise_in_bounds")
    return jnp.hstack([even[:, None], odd]).ravel()
