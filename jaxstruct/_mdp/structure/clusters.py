"""The tables of ApproxEquivalence. A cluster is named by the flat index of its first pair.

Clusters lie along the last axis of one table, so that a test against all of them is one kernel.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import floats, rows, schedule
from jaxstruct._core.fusion import any_of
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import Counts, unit_means
from jaxstruct._mdp.structure.profiles import BOTH
from jaxstruct._stats import laplace

# The rows of a table. Those of the sorted profile follow them.
_SIZE, _SAMPLES, _RADIUS, _REWARD_RADIUS, _REWARD, _PROFILE = range(6)


class Balls(NamedTuple):
    """The centres and radii of some clusters' confidence sets."""

    table: Array  # [row, ...]

    @property
    def size(self) -> Array:
        return self.table[_SIZE]

    @property
    def samples(self) -> Array:
        return self.table[_SAMPLES]

    @property
    def reward(self) -> Array:
        return self.table[_REWARD]

    @property
    def profile(self) -> Array:
        return self.table[_PROFILE:]


def distance(u: Balls, v: Balls) -> Array:
    """Return the optimistic distances of clusters, whose tables broadcast."""
    x, y = u.table, v.table
    profiles = lax.fori_loop(
        _PROFILE + 1,
        len(x),
        lambda rank, total: total + abs(x[rank] - y[rank]),
        abs(x[_PROFILE] - y[_PROFILE]),
        unroll=len(x) - _PROFILE <= rows.NARROW,
    )
    return jnp.maximum(
        profiles - (x[_RADIUS] + y[_RADIUS]),
        abs(x[_REWARD] - y[_REWARD]) - (x[_REWARD_RADIUS] + y[_REWARD_RADIUS]),
    )


class Clusters(NamedTuple):
    """A partition of the pairs."""

    labels: Array  # [pair]
    sums: Array  # [row, cluster] what adds up in a merge; 0 where no cluster has that name
    conflicts: Array  # [cluster, pair] whether some member is too far from that pair
    rounds: Array
    have_changed: Array

    def merged(self, partner: Array) -> "Clusters":
        """Merge each cluster with its partner, if that is not itself."""
        index, sums = partitions.singletons(partner.shape), self.sums
        joined = sums + rows.take(sums.T, partner).T

        def join_row(u: Array, table: Array) -> Array:
            v = rows.at(partner, u)
            return lax.cond(
                v > u,
                lambda: rows.updated(table, u, rows.at(table, u) | rows.at(table, v)),
                lambda: table,
            )

        if schedule.is_parallel():
            conflicts = self.conflicts | rows.take(self.conflicts, partner)
        else:  # only the rows that change, in place
            conflicts = lax.fori_loop(0, index.size, join_row, self.conflicts)
        return Clusters(
            labels=rows.take(jnp.minimum(index, partner), self.labels),
            sums=jnp.where(partner > index, joined, jnp.where(partner == index, sums, 0)),
            conflicts=conflicts,
            rounds=self.rounds + 1,
            have_changed=any_of(partner != index),
        )


class Pairs:
    """The state-action pairs to cluster, with radii at δ / (`split`·S·A)."""

    def __init__(
        self, counts: Counts, delta: ArrayLike, split: ArrayLike, weighted: bool, by: str = BOTH
    ) -> None:
        visits, self._weighted = floats(counts.visits.ravel()), weighted
        self._risk = laplace.log_risk(delta, split * visits.size)
        self._factor, self._log_subsets = laplace.l1_terms(counts.n_states)
        profiles = floats(counts.transitions.reshape(visits.size, -1).T)
        if counts.n_states == 1:  # the radius is 0, and rounding alone would separate profiles
            profiles = jnp.zeros_like(profiles)
        radii = visits * (self._radius(visits) if weighted else 0)
        rewards = visits * (unit_means(counts).ravel() if by == BOTH else 0)
        self._sums = jnp.vstack(
            [jnp.ones_like(visits), visits, radii, 0 * radii, rewards, profiles]
        )
        self._balls = self.balls(self._sums)

    def _radius(self, samples: Array) -> Array:
        return laplace.radius(samples, self._factor, self._log_subsets + self._risk)

    def balls(self, sums: Array) -> Balls:
        samples = sums[_SAMPLES]
        means = sums / laplace.samples(samples)
        radius = means[_RADIUS] if self._weighted else self._radius(samples)  # (3.13) or (3.3)
        reward_radius = laplace.radius(samples, laplace.REWARD_FACTOR, self._risk)
        radii = jnp.stack([radius, reward_radius])
        return Balls(jnp.concatenate([sums[:_RADIUS], radii, means[_REWARD:]]))

    def singletons(self) -> Clusters:
        table = self._balls.table
        conflicts = distance(Balls(table[..., None]), Balls(table[:, None])) > 0
        labels = partitions.singletons(table.shape[1:])
        return Clusters(labels, self._sums, conflicts, jnp.int32(0), jnp.bool_(True))

    def has_outlier(self, clusters: Clusters, u: Array, v: Array) -> Array:
        """Whether a member of u or v is too far from one of the other, or from the two merged."""
        merged = self.balls(rows.at(clusters.sums, u, 1) + rows.at(clusters.sums, v, 1))
        in_u, in_v = clusters.labels == u, clusters.labels == v
        is_far = distance(merged, self._balls) > 0
        return any_of((rows.at(clusters.conflicts, u) & in_v) | (is_far & (in_u | in_v)))
