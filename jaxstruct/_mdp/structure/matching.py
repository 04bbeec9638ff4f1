"""Finds the merges of one round of ApproxEquivalence, in the fastest way for each schedule.

A result gives each cluster's partner, or the cluster itself if it has none.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import rows, schedule
from jaxstruct._core.fusion import any_of, reduced
from jaxstruct._core.native import native
from jaxstruct._core.rows import at, updated
from jaxstruct._mdp.structure.clusters import Balls

# A precedence is (rank << _BITS) + index, so that one integer minimum finds the first item.
_BITS = 15
_INDEX = (1 << _BITS) - 1
_NOBODY = 1 << (2 * _BITS)
_REVISIONS = 6  # for each test of whether the choices have settled


class Rules(NamedTuple):
    """The tests of a merge. Each is symmetric."""

    distance: Callable[[Balls, Balls], Array]  # must be at most 0
    are_balanced: Callable[[Balls, Balls], Array]
    is_vetoed: Callable[[Array, Array], Array] | None  # of two clusters' names; costly, so last
    nearest_first: bool  # a cluster gives up if its nearest is taken or is not balanced with it


def match(balls: Balls, ties: Array, rules: Rules) -> Array:
    """By falling count, match each cluster that is still free with its nearest admissible one.

    Equal counts go by rising `ties`, and equal distances by that same order.
    """
    if schedule.is_parallel():
        return _all_at_once(balls, ties, rules)
    return native(lambda ties: _one_by_one(balls, ties, rules), ties)


def _one_by_one(balls: Balls, ties: Array, rules: Rules) -> Array:
    """Compute a row of distances only when a free cluster's turn comes."""
    size, is_live = len(ties), balls.samples > 0
    index = jnp.arange(size, dtype=jnp.int32)
    rank, queue = _ranked(balls.samples, ties)

    def choose(turn: Array, u: Array, partner: Array) -> Array:
        own, is_free = Balls(at(balls.table, u, 1)), partner == index
        distance, can_merge = rules.distance(own, balls), is_free & rules.are_balanced(own, balls)
        # An earlier cluster that is still free has refused this one already.
        is_asked = index != u if rules.nearest_first else can_merge & (rank > turn)
        # The bits of a float order as it does, and a maximum of integers vectorises.
        bits = lax.bitcast_convert_type(abs(distance), f"int{8 * distance.dtype.itemsize}")
        nearness = jnp.where(is_asked & is_live & (distance <= 0), bits, -1)

        def try_next(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            nearness = updated(last[0], last[1], -1)
            nearest = reduced(lax.max, nearness, -1)

            def test() -> tuple[Array, Array]:
                v = at(queue, reduced(lax.min, jnp.where(nearness == nearest, rank, size), size))
                return v, rules.is_vetoed(u, v) if rules.is_vetoed else jnp.bool_(False)

            v, is_vetoed = lax.cond(nearest >= 0, test, lambda: (u, jnp.bool_(False)))
            return nearness, v, is_vetoed

        v = lax.while_loop(lambda last: last[2], try_next, (nearness, u, jnp.bool_(True)))[1]
        if rules.nearest_first:
            v = jnp.where(at(can_merge, v), v, u)
        return updated(updated(partner, u, v), v, u)

    def take_turn(turn: Array, partner: Array) -> Array:
        u = at(queue, turn)
        return lax.cond(at(partner, u) == u, lambda: choose(turn, u, partner), lambda: partner)

    live = reduced(lax.max, jnp.where(is_live, rank + 1, 0), 0)
    return lax.fori_loop(jnp.int32(0), live, take_turn, index)


def _ranked(samples: Array, ties: Array) -> tuple[Array, Array]:
    """Return each live cluster's rank, and the clusters by rank. A sort would be a library call."""
    size = len(ties)
    index = jnp.arange(size, dtype=jnp.int32)

    def count(u: Array, rank: Array) -> Array:
        def with_u() -> Array:
            wins_tie = (at(ties, u) < ties) | ((at(ties, u) == ties) & (u < index))
            return rank + ((at(samples, u) > samples) | ((at(samples, u) == samples) & wins_tie))

        return lax.cond(at(samples, u) > 0, with_u, lambda: rank)

    first, last = jnp.int32(0), jnp.int32(size)
    rank = lax.fori_loop(first, last, count, jnp.zeros_like(index))
    # The clusters without samples share the rank after the last live one's.
    return rank, lax.fori_loop(first, last, lambda u, queue: updated(queue, at(rank, u), u), index)


def _all_at_once(balls: Balls, ties: Array, rules: Rules) -> Array:
    """Work on [cluster, cluster] tables, with no loop over the clusters."""
    index, is_live = jnp.arange(len(ties), dtype=jnp.int32), balls.samples > 0
    both = Balls(balls.table[..., None]), Balls(balls.table[:, None])
    distance, balanced = rules.distance(*both), rules.are_balanced(*both)
    near = is_live[:, None] & is_live & (distance <= 0) & (index[:, None] != index)
    order = _precedence(balls.samples, ties)

    def choose(allowed: Array, propose: Callable[[Array, Array], Array]) -> Array:
        candidates = jnp.where(allowed, distance, jnp.inf)
        if rules.is_vetoed is None:
            return propose(candidates, index)
        return _until_passed(candidates, propose, jax.vmap(rules.is_vetoed))

    if not rules.nearest_first:
        return choose(near & balanced, lambda table, guess: _greedy(table, order, guess))
    nearest = choose(near, lambda table, _: _closest(table, order, index))
    wanted = near & balanced & (nearest[:, None] == index)
    return _greedy(jnp.where(wanted, distance, jnp.inf), order, index)


def _until_passed(
    distance: Array,
    propose: Callable[[Array, Array], Array],
    fails: Callable[[Array, Array], Array],
) -> Array:
    """Remove the proposed merges that fail a test, and propose again, until all pass.

    The result is that of testing every candidate first. Remark 9 seldom fails, so this is faster.
    """
    index = jnp.arange(len(distance), dtype=jnp.int32)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        distance, partner, failed = state
        distance = jnp.where(failed[:, None] & (partner[:, None] == index), jnp.inf, distance)
        partner = propose(distance, partner)
        return distance, partner, (partner != index) & fails(index, partner)

    # At the start each cluster "fails" with itself, which strikes out the diagonal.
    start = (distance, index, jnp.ones(index.shape, bool))
    return lax.while_loop(lambda state: any_of(state[2]), attempt, start)[1]


def _precedence(weights: Array, noise: Array) -> Array:
    """Return integers that order the items by falling weight, and then by rising noise."""
    ahead = jnp.where(
        weights == weights[:, None], noise < noise[:, None], weights > weights[:, None]
    )
    return (ahead.sum(1, dtype=jnp.int32) << _BITS) + jnp.arange(len(weights), dtype=jnp.int32)


def _closest(distance: Array, order: Array, default: Array) -> Array:
    """Return each row's nearest item, and among equals the earliest in `order`."""

    def nearer(x: tuple[Array, Array], y: tuple[Array, Array]) -> tuple[Array, Array]:
        wins = (x[0] < y[0]) | ((x[0] == y[0]) & (x[1] < y[1]))
        return jnp.where(wins, x[0], y[0]), jnp.where(wins, x[1], y[1])

    items = distance, jnp.broadcast_to(order, distance.shape)
    nothing = jnp.array(jnp.inf, distance.dtype), jnp.int32(_NOBODY)
    least, first = lax.reduce(items, nothing, nearer, (1,))
    return jnp.where(least < jnp.inf, first & _INDEX, default)


def _greedy(distance: Array, order: Array, guess: Array) -> Array:
    """Match greedily in `order`: from a `guess`, all revise their choices until none changes.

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
