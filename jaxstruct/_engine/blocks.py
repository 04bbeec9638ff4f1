"""A block of steps with no loop in it, for devices on which each iteration is dear."""

import jax.numpy as jnp
from jax import Array

from jaxstruct._core import random, rows
from jaxstruct._engine.stepping import Route, Sampler, Tally, Walk

# Composing maps costs S operations a step and the budget test one per step of the block, so blocks
# are moderate, and large MDPs take a short chain of dependent lookups instead.
_COMPOSED_STEPS, _CHAINED_STEPS = 128, 16
_COMPOSED_ENTRIES = 512  # the most states × successors for which maps are composed
WORKING_BYTES = 4 * _COMPOSED_STEPS * _COMPOSED_ENTRIES // 2  # about, for one lane


def advance(key: Array, sampler: Sampler, route: Route, walk: Walk, stop: Array) -> Walk:
    """As `stepping.advance`, with the same random words, but for at most one block of steps."""
    states, _, width = sampler.successors.shape
    compose = states * sampler.slots <= _COMPOSED_ENTRIES
    offset = jnp.arange(_COMPOSED_STEPS if compose else _CHAINED_STEPS, dtype=jnp.int32)
    time, transitions, payments = walk.tally
    moves, coins = random.bits(key, time + offset, 0)

    def outcome(pair: Array, word: Array) -> Array:
        tails = rows.take(
            sampler.tails, pair[..., None] + jnp.arange(sampler.slots, dtype=jnp.uint32)
        )
        return pair + (word[..., None] < tails[..., 1:]).sum(-1, dtype=jnp.uint32)

    # Roll the path forward as though no budget ran out.
    if compose:
        maps = rows.take(sampler.successors.ravel(), outcome(route.played, moves[:, None]))
        pairs = rows.take(route.played, _path(maps, walk.state(sampler)))
    else:
        chain = [walk.pair]
        for word in jnp.unstack(moves[:-1]):
            chain.append(rows.take(route.next_pair, outcome(chain[-1], word)))
        pairs = jnp.stack(chain)
    entries, classes = outcome(pairs, moves), rows.take(route.classes, pairs)

    def affordable(labels: Array, left: Array) -> Array:
        spent = ((labels == labels[:, None]) & (offset < offset[:, None])).sum(1, dtype=jnp.int32)
        return spent < rows.take(left, labels)

    allowed = affordable(pairs, walk.pair_left) & affordable(classes, walk.class_left)
    length = jnp.where(allowed & (offset < stop - time), offset.size, offset).min()
    taken = (offset < length).astype(jnp.int32)
    if payments is not None:
        numbers = entries // width
        payments = payments.at[numbers].add(taken * sampler.is_paid(rows.take, numbers, coins))
    return Walk(
        tally=Tally(time + length, transitions.at[entries].add(taken), payments),
        pair=jnp.append(walk.pair, rows.take(route.next_pair, entries))[length],
        class_left=walk.class_left.at[classes].add(-taken),
        pair_left=walk.pair_left.at[pairs].add(-taken),
    )


def _path(maps: Array, first: Array) -> Array:
    """The state before each step, given each step's [S] map from state to next state.

    Neighbouring maps are composed, the path through those is found in the same way, and the states
    in between are filled in: logarithmic depth for a number of steps that is a power of two.
    """
    if len(maps) == 1:
        return first[None]
    early, late = maps[::2], maps[1::2]
    even = _path(jnp.take_along_axis(late, early, axis=1, mode="promise_in_bounds"), first)
    odd = jnp.take_along_axis(early, even[:, None], axis=1, mode="promise_in_bounds")
    return jnp.hstack([even[:, None], odd]).ravel()
