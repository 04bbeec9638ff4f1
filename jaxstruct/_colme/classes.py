"""The true classes (Definitions 21 and 26 of Asadi, 2022), from [agent] or [agent, d] means."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core.fusion import fold_rows


class PeerCounts(NamedTuple):
    """For each agent, the sizes of its estimated and true classes, itself included."""

    kept: Array  # in its estimated class
    right: Array  # of those, in its true class
    possible: Array  # in its true class, and its neighbours if there is a graph


def _width(means: Array, eta: ArrayLike) -> Array:
    """Return the largest true gap within a class: η, with room for rounding unless it is 0."""
    eta = jnp.asarray(eta)
    return jnp.where(eta > 0, eta + 2 * jnp.finfo(means.dtype).eps * abs(means).max(), 0)


def same_class(means: Array, eta: ArrayLike, peer_means: Array, own_means: Array) -> Array:
    """Return whether peers are within η of an agent, in every coordinate."""
    within = _width(means, eta)
    is_near = (peer_means >= own_means - within) & (peer_means <= own_means + within)
    return is_near.all(-1) if means.ndim > 1 else is_near


def class_table(means: Array, eta: ArrayLike) -> Array:
    """Return the [peer, agent] mask of the true classes."""
    return same_class(means, eta, means[:, None], means)


def count_peers(kept: Array, means: Array, eta: ArrayLike, class_sizes: Array) -> PeerCounts:
    """Compare a [peer, agent] mask of estimated classes with the true ones."""
    masks = kept, kept & class_table(means, eta)
    counts = (fold_rows(jnp.add, mask.astype(jnp.int32)) for mask in masks)
    return PeerCounts(next(counts), next(counts), class_sizes)


def class_targets(levels: Array, labels: Array, eta: ArrayLike) -> tuple[Array, Array]:
    """Return the mean (4.15) and size of each agent's true class, with no [agent, agent] table."""
    means = levels[labels]
    if levels.ndim > 1:
        near = class_table(levels, eta) * jnp.bincount(labels, length=len(levels))[:, None]
        sizes = near.sum(0, dtype=jnp.int32)
        shifts = (near[..., None] * (levels[:, None] - levels)).sum(0)
        return means + shifts[labels] / sizes[labels, None], sizes[labels]
    ordered, within = jnp.sort(means), _width(means, eta)
    first = jnp.searchsorted(ordered, means - within, side="left")
    end = jnp.searchsorted(ordered, means + within, side="right")
    centre, size = ordered[ordered.size // 2], (end - first).astype(jnp.int32)
    sums = jnp.cumulative_sum(ordered - centre, include_initial=True)
    mixed = centre + (sums[end] - sums[first]) / size
    return jnp.where(ordered[first] == ordered[end - 1], means, mixed), size
