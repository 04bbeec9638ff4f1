"""How far a learned partition is from the true one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import rows
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import Counts, checked_counts, frequencies


class Misclustering(NamedTuple):
    ratio: Array
    bias: Array


def misclustering(counts: Counts, classes: ArrayLike, true_classes: ArrayLike) -> Misclustering:
    r"""Measure how far learned classes are from the true ones: Section 3.6.3 of Asadi (2022).

    A pair is mis-clustered if it is not in its cluster's largest true class; among equally large
    ones, that with the most samples counts. With $M$ the set of such pairs, $c_e$ the cluster of
    the pair $e$, and $\hat p$ a pooled sorted profile,

    $$\text{ratio} = \frac{\lvert M \rvert}{S A}, \qquad \text{bias} = \sum_{e \in M}
    \lVert \hat p(\cdot \mid c_e) - \hat p(\cdot \mid c_e \setminus e) \rVert_1.$$

    Only available pairs count. Splitting a true class is not an error, so singletons score 0 on
    both.

    Args:
        counts: The samples from which the profiles are pooled.
        classes: [S, A] the learned labels, below S·A.
        true_classes: [S, A] the true labels, as from `exact_classes`.

    Returns:
        A named tuple of `ratio` and `bias`.
    """
    counts = checked_counts(counts)
    labels, valid = partitions.labels_in_range(classes, counts.reward_sums.shape, counts.mask)
    truth, valid_truth = partitions.labels_in_range(
        true_classes, counts.reward_sums.shape, counts.mask
    )
    measures = _measure(counts, labels.ravel(), truth.ravel())
    return jax.tree.map(lambda x: jnp.where(valid & valid_truth, x, jnp.nan), measures)


@jax.jit
def _measure(counts: Counts, labels: Array, truth: Array) -> Misclustering:
    own, pair = counts.transitions.reshape(labels.size, -1), partitions.singletons(labels.shape)

    # Number the cells in which a cluster meets a true class.
    label_order, truth_order, order = lax.sort((labels, truth, pair), num_keys=2)
    breaks = (label_order != jnp.roll(label_order, 1)) | (truth_order != jnp.roll(truth_order, 1))
    cell = pair.at[order].set(jnp.cumsum(breaks.at[0].set(False), dtype=jnp.int32))

    leads = jnp.ones(labels.shape, bool)
    size, samples = (
        partitions.class_total(x, cell) for x in (jnp.ones_like(pair), rows.total(own))
    )
    for score in (size, samples, cell):
        best = jnp.full_like(pair, -1).at[labels].max(jnp.where(leads, score, -1))
        leads &= score == best[labels]

    pooled = partitions.class_total(own, labels)
    with_it, without = (frequencies(x, rows.total(x)) for x in (pooled, pooled - own))
    shift = jnp.where(
        ~leads & (rows.total(pooled - own) > 0), rows.total(abs(with_it - without)), 0
    )
    pairs = None if counts.mask is None else counts.mask.ravel()
    return Misclustering(ratio=(~leads).mean(dtype=shift.dtype, where=pairs), bias=shift.sum())
