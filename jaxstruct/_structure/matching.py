"""Greedy matching on a [K, K] table of distances, infinite where two items may not be matched.

A result gives each item's partner, or the item itself if it has none.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import rows

# A precedence is (rank << _BITS) + index, so that one integer minimum finds the first item.
_BITS = 15
_INDEX = (1 << _BITS) - 1
_NOBODY = 1 << (2 * _BITS)


def precedence(weights: Array, noise: Array) -> Array:
    """Order items by falling weight, then by rising noise."""
    ahead = jnp.where(
        weights == weights[:, None], noise < noise[:, None], weights > weights[:, None]
    )
    return (ahead.sum(1, dtype=jnp.int32) << _BITS) + jnp.arange(len(weights), dtype=jnp.int32)


def _closest(distance: Array, order: Array, default: Array) -> Array:
    least = distance.min(-1, keepdims=True)
    first = jnp.where((distance == least) & (least < jnp.inf), order, _NOBODY).min(-1)
    return jnp.where(first < _NOBODY, first & _INDEX, default)


def nearest(distance: Array, order: Array) -> Array:
    """Each item's nearest other, the earliest in `order` among equals."""
    return _closest(distance, order, order & _INDEX)


def match(distance: Array, order: Array) -> Array:
    """In `order`, match each item that is still free with its nearest free one."""
    index = order & _INDEX
    queue = jnp.where(distance.min(1) < jnp.inf, order, _NOBODY)

    def serve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        partner, turn = state
        u = turn & _INDEX
        v = _closest(jnp.where(partner == index, rows.take(distance, u), jnp.inf), order, u)
        partner = jnp.where(index == u, v, jnp.where(index == v, u, partner))
        return partner, jnp.where((partner == index) & (queue > turn), queue, _NOBODY).min()

    return lax.while_loop(lambda state: state[1] < _NOBODY, serve, (index, queue.min()))[0]
