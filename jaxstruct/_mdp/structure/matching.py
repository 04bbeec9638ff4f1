"""Greedy matching on a [K, K] table of distances, infinite where two items may not be matched.

A result gives each item's partner, or the item itself if it has none.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import rows, schedule
from jaxstruct._core.fusion import fold

# A precedence is (rank << _BITS) + index, so that one integer minimum finds the first item.
_BITS = 15
_INDEX = (1 << _BITS) - 1
_NOBODY = 1 << (2 * _BITS)
_REVISIONS = 6  # for each test of whether the choices have settled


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


def match(distance: Array, order: Array, guess: Array | None = None) -> Array:
    """In `order`, match each item that is still free with its nearest free one.

    A `guess` at the result may save time.
    """
    if schedule.is_parallel():
        return _match_together(distance, order, order & _INDEX if guess is None else guess)
    index = order & _INDEX
    queue = jnp.where(distance.min(1) < jnp.inf, order, _NOBODY)

    def serve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        partner, turn = state
        u = turn & _INDEX
        v = _closest(jnp.where(partner == index, rows.take(distance, u), jnp.inf), order, u)
        partner = jnp.where(index == u, v, jnp.where(index == v, u, partner))
        return partner, _first(jnp.where((partner == index) & (queue > turn), queue, _NOBODY))

    return lax.while_loop(lambda state: state[1] < _NOBODY, serve, (index, _first(queue)))[0]


def _match_together(distance: Array, order: Array, guess: Array) -> Array:
    """As `match`, with no loop over the items: all revise their choices until none changes.

    An item's choice depends only on those of earlier items, so there is one such fixed point.
    """
    index = jnp.arange(len(order), dtype=jnp.int32)

    def first_claims(choice: Array) -> Array:
        """Return for each item the precedence of the first that chose it or chose as it."""
        involved = (choice != index) & ((choice == index[:, None]) | (index == index[:, None]))
        return jnp.where(involved, order, _NOBODY).min(1)

    def revise(choice: Array) -> Array:
        claims = first_claims(choice)
        free = jnp.minimum(claims, claims[:, None]) >= order[:, None]  # [chooser, item]
        return _closest(jnp.where(free, distance, jnp.inf), order, index)

    def revise_often(state: tuple[Array, Array]) -> tuple[Array, Array]:
        choice = lax.fori_loop(0, _REVISIONS - 1, lambda _, x: revise(x), state[1], unroll=True)
        return choice, revise(choice)

    start = jnp.full_like(index, -1), jnp.where(order < rows.take(order, guess), guess, index)
    choice = lax.while_loop(lambda state: (state[0] != state[1]).any(), revise_often, start)[1]
    claims = first_claims(choice)
    return jnp.where((choice == index) & (claims < _NOBODY), claims & _INDEX, choice)
