"""Strategies, which choose the peer that each agent queries.

A strategy maps a key, the `View` and the [peer, agent] class to one peer per agent. An agent that
is given its own number queries nobody.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._colme.view import View
from jaxstruct._core import InputError, checks
from jaxstruct._core.fusion import fold_rows, materialize
from jaxstruct._core.schedule import is_parallel

Strategy = Callable[[Array, View, Array], Array]
_BITS = 8  # peers to a word; with more, XLA would no longer fuse the class's test into the packing


def chosen_peers(strategy: Strategy, key: Array, view: View, members: Array) -> Array:
    """Ask a strategy for each agent's peer. One that does not exist becomes the agent itself."""
    agent = jnp.arange(view.last.size, dtype=jnp.int32)
    peer = jnp.asarray(strategy(key, view, members))
    if peer.shape != agent.shape or not jnp.issubdtype(peer.dtype, jnp.integer):
        raise InputError("a strategy must return one integer peer for each agent")
    if not is_parallel():  # or XLA:CPU would choose again, in scalar code, for each use
        peer = materialize(peer)
    return jnp.where((peer >= 0) & (peer < agent.size), peer, agent).astype(jnp.int32)


@checks.typed
def round_robin(key: Array, view: View, members: Array) -> Array:
    """Each agent queries all the others in turn, starting with the next.

    Args:
        key: Unused, since this strategy is not random.
        view: The agents' memories, of which `last` is read.
        members: The `[peer, agent]` mask of each agent's class, which this strategy ignores.

    Returns:
        The `[agent]` peers to ask.
    """
    size = view.last.size
    following = (view.last + 1) % size
    return jnp.where(following == jnp.arange(size), (following + 1) % size, following)


@checks.typed
def restricted_round_robin(key: Array, view: View, members: Array) -> Array:
    """As `round_robin`, but skipping the peers outside the agent's class.

    Args:
        key: Unused, since this strategy is not random.
        view: The agents' memories, of which `last` is read.
        members: The `[peer, agent]` mask of each agent's class.

    Returns:
        The `[agent]` peers to ask. An agent that is alone in its class gets its own number.
    """
    return next_member(view.last, members)


def next_member(last: Array, members: Array) -> Array:
    """Return the first of each agent's `members` after `last`, or itself if it has no other.

    The search runs on the mask packed into bits, which leaves the pass over the full tables almost
    nothing to do but read them.
    """
    size = last.size
    agent = jnp.arange(size, dtype=jnp.int32)
    words = _packed(members)
    first_peer = _BITS * jnp.arange(len(words), dtype=jnp.int32)[:, None]

    others = words & ~(1 << (agent - first_peer))  # a shift out of range gives 0
    later = others & (-1 << jnp.maximum(last + 1 - first_peer, 0))
    peer = first_peer + _lowest_bit(jnp.where(later != 0, later, others))
    turn = jnp.where(later != 0, peer, jnp.where(others != 0, peer + size, agent + 2 * size))
    return fold_rows(jnp.minimum, turn) % size


def _lowest_bit(words: Array) -> Array:
    """Return its position, read from a float's exponent, since few CPUs count bits in vectors."""
    return (lax.bitcast_convert_type((words & -words).astype(jnp.float32), jnp.int32) >> 23) - 127


def _packed(mask: Array) -> Array:
    """Pack a [peer, agent] mask into [word, agent] integers, the first peer in the lowest bit."""

    def words(groups: Array) -> Array:
        bits = (jnp.where(groups[:, bit], jnp.int32(1 << bit), 0) for bit in range(groups.shape[1]))
        return functools.reduce(jnp.bitwise_or, bits)

    whole = len(mask) // _BITS * _BITS
    parts = mask[:whole].reshape(-1, _BITS, mask.shape[1]), mask[None, whole:]
    return materialize(jnp.concatenate([words(groups) for groups in parts if groups.size]))
