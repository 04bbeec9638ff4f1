"""What becomes of a peer's answer: it may be changed on its way, and forgotten once it is old."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme.local import Window
from jaxstruct._colme.view import Answers, View, with_entries
from jaxstruct._core import InputError, floats, materialize, random, rows
from jaxstruct._core.offsets import Offset

Reply = Callable[[Array, Array, Array, Array], tuple[ArrayLike, ArrayLike]]
_REPLY_KEYS = 2**31 - 1  # a child of the step's key that a strategy will not use too


def received(
    reply: Reply, key: Array, peer: Array, sent: Answers, radius: Callable[[Array], Array]
) -> Answers:
    """Pass each agent's answer through `reply`, and give it the `radius` of its new count."""
    keys = random.children(random.child(random.as_key(key), _REPLY_KEYS), peer.size)
    counts = jnp.broadcast_to(sent.counts, peer.shape)
    each = jax.vmap(lambda *answer: _checked(reply, *answer))
    means, counts = materialize(each(keys, peer, sent.means.T, counts))
    means = means.T

    has_mean = jnp.isfinite(jnp.atleast_2d(means)).all(0)
    is_usable = has_mean & (counts > 0) & (counts < jnp.inf)
    radii = jnp.where(is_usable, radius(jnp.where(is_usable, counts, 1)), jnp.inf)
    changed = Answers(jnp.where(is_usable, means, 0), jnp.where(is_usable, counts, 0), radii)
    is_own = peer == jnp.arange(peer.size)
    return jax.tree.map(lambda own, other: jnp.where(is_own, own, other), sent, changed)


def _checked(
    reply: Reply, key: Array, sender: Array, mean: Array, count: Array
) -> tuple[Array, Array]:
    answer = reply(key, sender, mean, count)
    is_pair = isinstance(answer, tuple | list) and len(answer) == 2
    if not is_pair or [jnp.shape(part) for part in answer] != [mean.shape, ()]:
        raise InputError(
            f"reply must return one answer: a mean of shape {list(mean.shape)}, and one count"
        )
    return floats(answer[0]), floats(answer[1])


def in_users_units(
    reply: Reply, offset: Offset, key: Array, sender: Array, mean: Array, count: Array
) -> tuple[Array, Array]:
    """Call `reply` on a mean with its offset. Only the change is rounded to those units."""
    shown = materialize(offset.added_to(mean))
    changed, count = _checked(reply, key, sender, shown, count)
    return mean + (materialize(changed) - shown), count


class History(NamedTuple):
    """When each answer came. An agent gets one a step, so at most one a step grows too old."""

    peers: Array  # [window, agent] whom it asked at each of the last steps
    times: Array  # [peer, agent] the step of the latest answer, counted from 0
    time: Array  # the number of steps taken

    @staticmethod
    def blank(window: Window) -> "History":
        length, size = len(window.samples), window.samples.shape[-1]
        nobody = jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32), (length, size))
        return History(nobody, jnp.zeros((size, size), jnp.int32), window.time)

    def plus(self, peer: Array) -> "History":
        peers = rows.updated(self.peers, self.time % len(self.peers), peer)
        times = self.times.at[peer, jnp.arange(peer.size)].set(self.time, unique_indices=True)
        return History(peers, times, self.time + 1)

    def without_stale(self, view: View) -> View:
        """Blank the answer that came one window ago, or else the own entry, which is due anyway."""
        peer = rows.at(self.peers, self.time % len(self.peers))
        agent = jnp.arange(peer.size, dtype=jnp.int32)
        is_stale = self.times[peer, agent] == self.time - len(self.peers)
        blank = Answers(floats(0), floats(0), floats(jnp.inf))
        return with_entries(view, materialize(jnp.where(is_stale, peer, agent)), blank)
