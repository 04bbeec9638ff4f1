"""The named learners. Equation numbers are those of Asadi (2022).

All take these arguments:
    delta: The risk δ, in (0, 1). Traced.
    radius_scale: Multiplies both planning radii; below 1 it voids any guarantee. Traced.
    growth: An episode ends once a count has grown by this share; 1 is doubling. Traced.
    known_rewards: Tell the learner the mean rewards (Remark 3).
    max_sweeps: EVI's cap in each episode.
"""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxstruct import radii
from jaxstruct._core import checks
from jaxstruct._learners.boxes import minimal_ucrl3_set, ucrl2b_set, ucrl3_set
from jaxstruct._learners.confidence import L1Set, confidence_set
from jaxstruct._learners.divergence import kl_set
from jaxstruct._learners.evi import FEW_SWEEPS, MAX_SWEEPS
from jaxstruct._learners.grouping import (
    Grouping,
    KnownClasses,
    LearnedClasses,
    known_profiles,
    labels_of,
)
from jaxstruct._learners.optimist import Optimist, SetRule
from jaxstruct._learners.planner import shared_fields
from jaxstruct._learners.protocol import Learner
from jaxstruct._structure.clustering import MergeRule
from jaxstruct._structure.pooling import Estimate


def ucrl2(
    delta: ArrayLike = 0.05,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """UCRL2 (Jaksch, Ortner and Auer, 2010), with its original radii. It is told nothing."""
    return _learner(Grouping(), _jaksch, delta, radius_scale, known_rewards, growth, max_sweeps)


def ucrl2_l(
    delta: ArrayLike = 0.05,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """UCRL2 with the tighter, time-uniform Laplace radii (3.2). It is told nothing."""
    return _learner(Grouping(), _pooled, delta, radius_scale, known_rewards, growth, max_sweeps)


def c_ucrl_known(
    delta: ArrayLike = 0.05,
    *,
    classes: Any = None,
    profiles: Any = None,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """C-UCRL told the classes and profiles (Algorithm 7), with the pooled radius (3.6).

    Args:
        classes: [S, A] labels to use in place of the true classes; they may be wrong.
        profiles: [S, A, k] each pair's likeliest successors in order, in place of the true ones.
    """
    grouping = known_profiles(classes, profiles)
    return _learner(grouping, _pooled, delta, radius_scale, known_rewards, growth, max_sweeps)


def c_ucrl_classes(
    delta: ArrayLike = 0.05,
    *,
    classes: Any = None,
    weighted: bool = True,
    highest_index_first: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """C-UCRL told the classes only. It estimates profiles (3.8) and uses the radius (3.9).

    (3.9) bounds the sorted profile but not its order, and splits δ over classes where its proof
    needs pairs. So the true MDP can leave the set: `coverage=True` measures how often.

    Args:
        classes: [S, A] labels to use in place of the true classes; they may be wrong.
        weighted: False uses β at the class's count, which has no coverage guarantee.
        highest_index_first: See `sort_profiles`.
    """
    grouping = KnownClasses(classes=labels_of(classes), highest_index_first=highest_index_first)
    rule = _weighted if weighted else _pooled
    return _learner(grouping, rule, delta, radius_scale, known_rewards, growth, max_sweeps)


def c_ucrl(
    delta: ArrayLike = 0.05,
    alpha: ArrayLike = 4.0,
    *,
    weighted: bool = False,
    weighted_clustering: bool = False,
    printed_rule: bool = False,
    remark9: bool = True,
    highest_index_first: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """C-UCRL told nothing (Algorithm 8): it runs `approx_equivalence` before each episode.

    The default radius, β at the cluster's count, is that of the thesis's experiments. It has NO
    coverage guarantee, and much of this learner's advantage comes from its narrowness, not from
    structure. Compare with `ucrl2_l(radius_scale=0.2)`.

    Args:
        alpha: Merge clusters only if their samples per member are within this factor. Traced.
        weighted: Plan with the count-weighted radius (3.9).
        weighted_clustering: Cluster with the count-weighted radius (3.13).
        printed_rule: See `approx_equivalence`.
        remark9: See `approx_equivalence`.
        highest_index_first: See `sort_profiles`.
    """
    grouping = LearnedClasses(
        alpha=checks.ALPHA.scalar(alpha),
        rule=MergeRule(weighted_clustering, printed_rule, remark9),
        highest_index_first=highest_index_first,
    )
    rule = _weighted if weighted else _pooled
    return _learner(grouping, rule, delta, radius_scale, known_rewards, growth, max_sweeps)


def ucrl3(
    delta: ArrayLike = 0.05,
    *,
    minimal_support: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = FEW_SWEEPS,
) -> Learner:
    """UCRL3 (Bourel, Maillard and Talebi, 2020). It is told nothing.

    Each probability has its own time-uniform interval, `concentration.bernstein_interval`, and EVI
    leaves out the unseen successors that could add little.

    Args:
        minimal_support: Leave out all but the best of them, as statisticalrl-learners 2.2507 does.
            Its plans are then not optimistic.
    """
    rule = minimal_ucrl3_set if minimal_support else ucrl3_set
    return _learner(Grouping(), rule, delta, radius_scale, known_rewards, growth, max_sweeps)


def c_ucrl3_known(
    delta: ArrayLike = 0.05,
    *,
    classes: Any = None,
    profiles: Any = None,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = FEW_SWEEPS,
) -> Learner:
    """UCRL3 on counts pooled as in `c_ucrl_known`, whose arguments it takes."""
    return _learner(
        known_profiles(classes, profiles),
        ucrl3_set,
        delta,
        radius_scale,
        known_rewards,
        growth,
        max_sweeps,
    )


def kl_ucrl(
    delta: ArrayLike = 0.05,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """KL-UCRL (Filippi, Cappé and Garivier, 2010): Kullback-Leibler balls. It is told nothing."""
    return _learner(Grouping(), kl_set, delta, radius_scale, known_rewards, growth, max_sweeps)


def ucrl2b(
    delta: ArrayLike = 0.05,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """UCRL2B (Fruit, Pirotta and Lazaric, 2020): Bernstein intervals. It is told nothing."""
    return _learner(Grouping(), ucrl2b_set, delta, radius_scale, known_rewards, growth, max_sweeps)


def _pooled(estimate: Estimate, time: Array, delta: Array, scale: Array) -> L1Set:
    return confidence_set(estimate, delta, radius_scale=scale)


def _weighted(estimate: Estimate, time: Array, delta: Array, scale: Array) -> L1Set:
    return confidence_set(estimate, delta, radius_scale=scale, weighted=True)


def _jaksch(estimate: Estimate, time: Array, delta: Array, scale: Array) -> L1Set:
    states, actions = estimate.visits.shape
    return L1Set.around(
        estimate,
        scale * radii.jaksch_transition(estimate.visits, time, states, actions, delta),
        scale * radii.jaksch_reward(estimate.visits, time, states, actions, delta),
    )


def _learner(
    grouping: Grouping,
    confidence: SetRule,
    delta: ArrayLike,
    radius_scale: ArrayLike,
    known_rewards: bool,
    growth: ArrayLike,
    max_sweeps: int,
) -> Learner:
    return Optimist(
        delta=checks.DELTA.scalar(delta),
        radius_scale=checks.RADIUS_SCALE.scalar(radius_scale),
        confidence=confidence,
        **shared_fields(grouping, known_rewards, growth, max_sweeps),
    )
