"""ApproxEquivalence with a temperature, for pathwise gradients in δ and α."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct import radii
from jaxstruct._core import checks, random, rows, segments
from jaxstruct._mdp.counts import Counts, one_table, unit_means
from jaxstruct._structure import clustering
from jaxstruct._structure.pooling import Estimate, pool

_RULE = clustering.MergeRule(weighted=False, printed_rule=False, remark9=True)


def soft_equivalence(
    key: Array,
    counts: Counts,
    *,
    temperature: ArrayLike,
    delta: ArrayLike = 0.05,
    alpha: ArrayLike = 4.0,
) -> Array:
    """[S·A, S·A] how far each two pairs share a class, from 0 to 1: a smooth `approx_equivalence`.

    For two pairs, take their clusters in the last round in which the hard algorithm, with its
    default options, kept them apart. Their weight is those clusters' admissibility, with each test
    replaced by a sigmoid: σ(−distance / T) · σ((ln α − |ln ratio|) / T). As the temperature T
    falls this tends to the hard partition, except exactly on a test's boundary. It is smooth in
    δ, α and T between the values at which the order of merges changes.
    """
    counts = one_table(counts)
    clustering.check_size(counts.n_states, counts.n_actions)
    numbers = (
        checks.DELTA.scalar(delta),
        checks.ALPHA.scalar(alpha),
        checks.TEMPERATURE.scalar(temperature),
    )
    return _soft_equivalence(random.as_key(key), counts, *numbers)


class _Apart(NamedTuple):
    """[pair, pair] tables about the row's and the column's clusters, when last distinct."""

    samples: Array  # of the row's
    size: Array  # of the row's
    profile_gap: Array
    reward_gap: Array


def _last_apart(record: _Apart, labels: Array, table: clustering.Summary) -> _Apart:
    samples, size, profile, reward = (rows.take(x, labels) for x in table)
    now = _Apart(
        samples[:, None],
        size[:, None],
        rows.total(abs(profile[:, None] - profile)),
        abs(reward[:, None] - reward),
    )
    return jax.tree.map(
        lambda new, old: jnp.where(labels[:, None] != labels, new, old), now, record
    )


@jax.jit
def _soft_equivalence(
    key: Array, counts: Counts, delta: Array, alpha: Array, temperature: Array
) -> Array:
    pairs, split = counts.reward_sums.size, jnp.asarray(clustering.DEFAULT_SPLIT)
    blank = _Apart(*[jnp.zeros((pairs, pairs))] * 4)
    hard = lax.stop_gradient((counts, delta, alpha))
    labels, apart = clustering.cluster(key, *hard, split, _RULE, watch=(_last_apart, blank))

    radius = radii.transition(apart.samples, counts.n_states, delta, split * pairs)
    reward_radius = radii.reward(apart.samples, delta, split * pairs)
    distance = jnp.maximum(
        apart.profile_gap - (radius + radius.T),
        apart.reward_gap - (reward_radius + reward_radius.T),
    )
    load = jnp.log(jnp.maximum(apart.samples, 1) / jnp.maximum(apart.size, 1))
    largest = jnp.finfo(load.dtype).max  # α = ∞ would make the gradients NaN
    slack = jnp.log(jnp.minimum(checks.ALPHA.or_nan(alpha), largest)) - abs(load - load.T)
    temperature = checks.TEMPERATURE.or_nan(temperature)
    weight = jax.nn.sigmoid(-distance / temperature) * jax.nn.sigmoid(slack / temperature)

    # Clusters that pass both tests and still end apart have failed Remark 9, which stays hard.
    vetoed = (labels.reshape(-1, 1) != labels.ravel()) & (distance <= 0) & (slack >= 0)
    visited = counts.visits.ravel() > 0
    weight *= visited[:, None] & visited & ~vetoed
    return jnp.where(jnp.eye(pairs, dtype=bool), 1, weight)


def soft_pool(counts: Counts, weights: ArrayLike, profiles: Any) -> Estimate:
    """As `pool`, but each pair takes each other's samples with a weight from `soft_equivalence`.

    The pooled `visits` are floats, `n_classes` is the sum over pairs of one over their total
    weight, and `classes` are singletons. Use it with the pooled radius.
    """
    counts = one_table(counts)
    visits, weights = checks.floats(counts.visits), checks.floats(weights)
    checks.expect_shape("weights", weights, (visits.size, visits.size), "[S·A, S·A]")
    alone = pool(counts, segments.singletons(visits.shape), profiles)
    own = visits[..., None] * jnp.dstack(
        [alone.probabilities, unit_means(counts), jnp.ones_like(visits)]
    )
    sums = jnp.matmul(weights, own.reshape(visits.size, -1), precision="highest").reshape(own.shape)
    means = sums / jnp.maximum(sums[..., -1:], 1)
    return dataclasses.replace(
        alone,
        probabilities=means[..., :-2],
        rewards=means[..., -2],
        visits=sums[..., -1],
        n_classes=(1 / weights.sum(1)).sum(),
    )
