"""Strategies, which choose the peer that each agent queries.

A strategy maps a key, the `View` and the [peer, agent] class to one peer per agent. An agent that
is given its own number queries nobody.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxstruct._colme.view import View
from jaxstruct._core import InputError, checks
from jaxstruct._core.fusion import fold_rows

Strategy = Callable[[Array, View, Array], Array]


def chosen_peers(strategy: Strategy, key: Array, view: View, members: Array) -> Array:
    """Ask a strategy for each agent's peer. One that does not exist becomes the agent itself."""
    agent = jnp.arange(view.last.size, dtype=jnp.int32)
    peer = jnp.asarray(strategy(key, view, members))
    if peer.shape != agent.shape or not jnp.issubdtype(peer.dtype, jnp.integer):
        raise InputError("a strategy must return one integer peer for each agent")
    return jnp.where((peer >= 0) & (peer < agent.size), peer, agent).astype(jnp.int32)


@checks.typed
def round_robin(key: Array, view: View, members: Array) -> Array:
    """Each agent queries all the others in turn, starting with the next."""
    size = view.last.size
    following = (view.last + 1) % size
    return jnp.where(following == jnp.arange(size), (following + 1) % size, following)


@checks.typed
def restricted_round_robin(key: Array, view: View, members: Array) -> Array:
    """As `round_robin`, but skipping the peers outside the agent's class."""
    return next_member(view.last, members)


def next_member(last: Array, members: Array) -> Array:
    """Return the first of each agent's `members` after `last`, or itself if it has no other."""
    size = last.size
    agent = jnp.arange(size, dtype=jnp.int32)
    peer = agent[:, None]
    turn = jnp.where(peer > last, peer, peer + size)
    first = fold_rows(jnp.minimum, jnp.where(members & (peer != agent), turn, agent + 2 * size))
    return first % size
