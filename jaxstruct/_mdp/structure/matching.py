"""Greedy matching on a [K, K] table of distances, infinite where two items may not be matched.

A result gives each item's partner, or the item itself if it has none.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import rows
from jaxstruct._core.fusion import fold

# A precedence is (rank << _BITS) + index, so that one integer minimum finds the first item.
_BITS = 15
_INDEX = (1 << _BITS) - 1
_NOBODY = 1 << (2 * _BITS)


def precedence(weights: Array, noise: Array) -> Array:
    """Return integers that order the items by falling weight, and then by rising noise."""
    ahead = jnp.where(
        weights == weights[:, None], noise < noise[:, None], weights > weights[:, None]
    )
    return (ahead.sum(1, dtype=jnp.int32) << _BITS) + jnp.arange(len(weights), dtype=jnp.int32)


def _first(order: Array) -> Array:
    return fold(lax.min, order, _NOBODY)


def _closest(distance: Array, order: Array, default: Array) -> Array:
    def nearer(x: tuple[Array, Array], y: tuple[Array, Array]) -> tuple[Array, Array]:
        wins = (x[0] < y[0]) | ((x[0] == y[0]) & (x[1] < y[1]))
        return jnp.where(wins, x[0], y[0]), jnp.where(wins, x[1], y[1])

    items = distance, jnp.broadcast_to(order, distance.shape)
    nothing = jnp.array(jnp.inf, distance.dtype), jnp.int32(_NOBODY)
    least, first = lax.reduce(items, nothing, nearer, (distance.ndim - 1,))
    return jnp.where(least < jnp.inf, first & _INDEX, default)


def nearest(distance: Array, order: Array) -> Array:
    """Return each item's nearest other, and among equals the earliest in `order`."""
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
        return partner, _first(jnp.where((partner == index) & (queue > turn), queue, _NOBODY))

    return lax.while_loop(lambda state: state[1] < _NOBODY, serve, (index, _first(queue)))[0]
