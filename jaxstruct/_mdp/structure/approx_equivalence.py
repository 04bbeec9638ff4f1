"""ApproxEquivalence: classes learned from counts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import checks, floats, random, rows
from jaxstruct._core.fusion import fold, materialize
from jaxstruct._mdp import limits, partitions
from jaxstruct._mdp.counts import Counts, checked_counts, unit_means
from jaxstruct._mdp.radii import DEFAULT_DELTA
from jaxstruct._mdp.structure.matching import match, nearest, precedence
from jaxstruct._stats import laplace

DEFAULT_ALPHA, DEFAULT_SPLIT = 4.0, 3.0
ALPHA = checks.at_least(1, "alpha")
DELTA_SPLIT = checks.Domain(
    "delta_split", "finite and at least 1", lambda x: (x >= 1) & (x < jnp.inf)
)


class MergeRule(NamedTuple):
    """The static options of `approx_equivalence`."""

    weighted: bool = False
    nearest_first: bool = False
    check_members: bool = True


def approx_equivalence(
    key: Array,
    counts: Counts,
    *,
    delta: ArrayLike = DEFAULT_DELTA,
    alpha: ArrayLike = DEFAULT_ALPHA,
    weighted: bool = False,
    nearest_first: bool = False,
    check_members: bool = True,
    delta_split: ArrayLike = DEFAULT_SPLIT,
) -> Array:
    """Cluster the pairs that the counts cannot tell apart; return [S, A] labels 0..C−1.

    This is Algorithm 6 of Asadi (2022), with rewards compared too. Two clusters are admissible if
    their confidence balls meet, for both sorted profiles and rewards, and their samples per member
    are within a factor `alpha`. In each round clusters go by falling count, and each that is still
    free merges with its nearest free admissible one. Pairs never visited stay alone,
    and unavailable ones get −1.

    Theorem 8 is about `weighted=True, delta_split=1, alpha=inf`. Bad traced input gives −1.

    Args:
        key: Breaks ties between equal counts.
        weighted: Use the count-weighted transition radius (3.13). The default, β at the cluster's
            count, is what the thesis's experiments use; it has no coverage guarantee.
        nearest_first: Pick the nearest neighbour first, and give up if it is taken or fails the α
            test, as the algorithm is printed.
        check_members: Also require every member to be close to every other, and to the merged
            cluster (Remark 9).
        delta_split: Radii are taken at δ / (`delta_split`·S·A).

    >>> counts = Counts.from_arrays([[[900, 100], [500, 500]], [[95, 905], [490, 510]]])
    >>> approx_equivalence(jax.random.key(0), counts).tolist()
    [[0, 1], [0, 1]]
    """
    counts = checked_counts(counts)
    check_size(counts.n_states, counts.n_actions)
    rule = MergeRule(weighted, nearest_first, check_members)
    numbers = checks.DELTA.scalar(delta), ALPHA.scalar(alpha), DELTA_SPLIT.scalar(delta_split)
    return _approx_equivalence(random.as_key(key), counts, *numbers, rule)


def check_size(n_states: int, n_actions: int) -> None:
    checks.within_limit(
        "the number of state-action pairs to cluster", n_states * n_actions, limits.CLUSTERED_PAIRS
    )


@functools.partial(jax.jit, static_argnums=5)
def _approx_equivalence(
    key: Array, counts: Counts, delta: Array, alpha: Array, split: Array, rule: MergeRule
) -> Array:
    valid = checks.DELTA.holds(delta) & ALPHA.holds(alpha) & DELTA_SPLIT.holds(split)
    valid &= ~jnp.isnan(counts.reward_sums).any()
    labels, _ = watched(key, counts, delta, alpha, split, rule)
    return jnp.where(valid, partitions.renumber(labels, counts.mask), -1)


# Rows of the [row, cluster] table of sums that add up in a merge; the sorted counts follow them.
# A cluster is named by its first pair. One table takes far fewer kernels than one array each.
_SIZE, _VISITS, _RADIUS, _REWARD = range(4)


class _Balls(NamedTuple):
    """The centre and the radii of each cluster's confidence set."""

    profile: Array  # [W, K]
    reward: Array
    radius: Array
    reward_radius: Array


def _distances(u: _Balls, v: _Balls) -> Array:
    """Return [K, K] the optimistic distance (3.14), or its reward analogue if that is larger."""

    def apart(x: Array, y: Array) -> Array:
        return abs(x[:, None] - y)

    profiles = lax.fori_loop(
        1,
        len(u.profile),
        lambda rank, total: total + apart(u.profile[rank], v.profile[rank]),
        apart(u.profile[0], v.profile[0]),
        unroll=len(u.profile) <= rows.NARROW,
    )
    return jnp.maximum(
        profiles - (u.radius[:, None] + v.radius),
        apart(u.reward, v.reward) - (u.reward_radius[:, None] + v.reward_radius),
    )


def _until_passed(
    distance: Array, propose: Callable[[Array, Array], Array], fails: Callable[[Array], Array]
) -> Array:
    """Remove the proposed merges that fail a test, and propose again, until all pass.

    The result is that of testing every candidate first. Remark 9 seldom fails, so this is faster.
    """
    index = jnp.arange(len(distance), dtype=jnp.int32)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        distance, partner, failed = state
        distance = jnp.where(failed[:, None] & (partner[:, None] == index), jnp.inf, distance)
        partner = propose(distance, partner)
        return distance, partner, (partner != index) & fails(partner)

    # At the start each cluster "fails" with itself, which strikes out the diagonal.
    start = (distance, index, jnp.ones(index.shape, bool))
    return lax.while_loop(lambda state: fold(lax.bitwise_or, state[2], False), attempt, start)[1]


class Summary(NamedTuple):
    """Each cluster at the start of a round, by label."""

    samples: Array
    size: Array
    profile: Array  # [K, W]
    reward: Array


def cluster(key: Array, counts: Counts, delta: Array, alpha: Array, rule: MergeRule) -> Array:
    return watched(key, counts, delta, alpha, jnp.asarray(DEFAULT_SPLIT), rule)[0]


def watched(
    key: Array,
    counts: Counts,
    delta: Array,
    alpha: Array,
    split: Array,
    rule: MergeRule,
    watch: tuple[Callable[[Any, Array, Summary], Any], Any] = (lambda *_: None, None),
) -> tuple[Array, Any]:
    """Return [S, A] labels, each the flat index of its cluster's first pair, and a record.

    `watch` holds a function that updates the record from each round's labels and `Summary`, and the
    initial record.
    """
    visits = floats(counts.visits.ravel())
    index, risk = partitions.singletons(visits.shape), laplace.log_risk(delta, split * visits.size)
    factor, log_subsets = laplace.l1_terms(counts.n_states)
    factors, log_terms = floats([[factor], [laplace.REWARD_FACTOR]]), floats([[log_subsets], [0]])

    def balls(sums: Array) -> _Balls:
        means = sums / laplace.samples(sums[_VISITS])
        pooled, reward_radius = laplace.radius(sums[_VISITS], factors, log_terms + risk)
        radius = means[_RADIUS] if rule.weighted else pooled
        return _Balls(means[_REWARD + 1 :], means[_REWARD], radius, reward_radius)

    profiles = floats(counts.transitions.reshape(visits.size, -1).T)
    if counts.n_states == 1:  # the radius is 0, and rounding alone would separate equal profiles
        profiles = jnp.zeros_like(profiles)
    radius = laplace.radius(visits, factor, log_subsets + risk) if rule.weighted else 0
    rewards = visits * unit_means(counts).ravel()
    initial = jnp.vstack([jnp.ones_like(visits), visits, visits * radius, rewards, profiles])
    pairs = balls(initial)

    class State(NamedTuple):
        labels: Array
        sums: Array
        conflicts: Array  # [cluster, pair]: some member is too far from that pair
        rounds: Array
        changed: Array
        record: Any

    def merge_round(state: State) -> State:
        labels, sums, conflicts = state.labels, state.sums, state.conflicts
        size, samples = sums[_SIZE], sums[_VISITS]
        live, own = samples > 0, balls(sums)
        distance = _distances(own, own)
        near = live[:, None] & live & (distance <= 0) & (index[:, None] != index)
        load, load_back = samples[:, None] * size, size[:, None] * samples
        balanced = (load <= alpha * load_back) & (load_back <= alpha * load)
        order = precedence(samples, materialize(random.bits(key, state.rounds, index)[0]))

        def merged(partner: Array) -> Array:
            return sums + rows.take(sums.T, partner).T

        def members_disagree(partner: Array) -> Array:
            theirs = labels == partner[:, None]
            outliers = _distances(balls(merged(partner)), pairs) > 0
            return ((conflicts & theirs) | (outliers & (theirs | (labels == index[:, None])))).any(
                1
            )

        def choose(allowed: Array, propose: Callable[[Array, Array], Array]) -> Array:
            candidates = jnp.where(allowed, distance, jnp.inf)
            if not rule.check_members:
                return propose(candidates, index)
            return _until_passed(candidates, propose, members_disagree)

        if rule.nearest_first:
            wanted = (
                near & balanced & (choose(near, lambda d, _: nearest(d, order))[:, None] == index)
            )
            partner = match(jnp.where(wanted, distance, jnp.inf), order)
        else:
            partner = choose(near & balanced, lambda d, guess: match(d, order, guess))

        return State(
            labels=rows.take(jnp.minimum(index, partner), labels),
            sums=jnp.where(partner > index, merged(partner), jnp.where(partner == index, sums, 0)),
            conflicts=conflicts | rows.take(conflicts, partner),
            rounds=state.rounds + 1,
            changed=fold(lax.bitwise_or, partner != index, False),
            record=watch[0](
                state.record, labels, Summary(samples, size, own.profile.T, own.reward)
            ),
        )

    conflicts = _distances(pairs, pairs) > 0
    start = State(index, initial, conflicts, jnp.int32(0), jnp.bool_(True), watch[1])
    end = lax.while_loop(lambda state: state.changed, merge_round, start)
    return end.labels.reshape(counts.reward_sums.shape), end.record
