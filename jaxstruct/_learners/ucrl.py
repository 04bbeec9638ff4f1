"""The named learners. Equation numbers are those of Asadi (2022).

All take these arguments:
    delta: The risk δ, in (0, 1). Traced.
    radius_scale: Multiplies both planning radii; below 1 it voids any guarantee. Traced.
    known_rewards: Tell the learner the mean rewards (Remark 3).
    max_sweeps: EVI's cap in each episode.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct import radii
from jaxstruct._core import checks
from jaxstruct._learners.confidence import L1Set, confidence_set
from jaxstruct._learners.evi import MAX_SWEEPS
from jaxstruct._learners.grouping import Grouping, KnownClasses, KnownProfiles, LearnedClasses
from jaxstruct._learners.optimist import Optimist, SetRule
from jaxstruct._learners.protocol import Learner
from jaxstruct._structure.clustering import MergeRule
from jaxstruct._structure.pooling import Estimate, ranked_states


def ucrl2(
    delta: ArrayLike = 0.05,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """UCRL2 (Jaksch, Ortner and Auer, 2010), with its original radii. It is told nothing."""
    return _learner(Grouping(), _jaksch, delta, radius_scale, known_rewards, max_sweeps)


def ucrl2_l(
    delta: ArrayLike = 0.05,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """UCRL2 with the tighter, time-uniform Laplace radii (3.2). It is told nothing."""
    return _learner(Grouping(), _pooled, delta, radius_scale, known_rewards, max_sweeps)


def c_ucrl_known(
    delta: ArrayLike = 0.05,
    *,
    classes: Any = None,
    profiles: Any = None,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    max_sweeps: int = MAX_SWEEPS,
) -> Learner:
    """C-UCRL told the classes and profiles (Algorithm 7), with the pooled radius (3.6).

    Args:
        classes: [S, A] labels to use in place of the true classes; they may be wrong.
        profiles: [S, A, k] each pair's likeliest successors in order, in place of the true ones.
    """
    grouping = KnownProfiles(
        classes=_labels(classes), profiles=None if profiles is None else ranked_states(profiles)
    )
    return _learner(grouping, _pooled, delta, radius_scale, known_rewards, max_sweeps)


def c_ucrl_classes(
    delta: ArrayLike = 0.05,
    *,
    classes: Any = None,
    weighted: bool = True,
    highest_index_first: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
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
    grouping = KnownClasses(classes=_labels(classes), highest_index_first=highest_index_first)
    rule = _weighted if weighted else _pooled
    return _learner(grouping, rule, delta, radius_scale, known_rewards, max_sweeps)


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
    return _learner(grouping, rule, delta, radius_scale, known_rewards, max_sweeps)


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


def _labels(classes: Any) -> Array | None:
    """Bring any labels, numbers or text, below S·A."""
    if classes is None:
        return None
    xp: Any = jnp if checks.is_traced(classes) else np
    labels = xp.asarray(classes)
    if labels.ndim != 2:
        raise checks.InputError(f"classes must have shape [S, A], not {list(labels.shape)}")
    if xp is np and (labels != labels).any():
        raise checks.InputError(f"classes{list(checks.first(labels != labels))} is NaN")
    return jnp.asarray(xp.searchsorted(xp.sort(labels.ravel()), labels), jnp.int32)


def _learner(
    grouping: Grouping,
    confidence: SetRule,
    delta: ArrayLike,
    radius_scale: ArrayLike,
    known_rewards: bool,
    max_sweeps: int,
) -> Learner:
    return Optimist(
        delta=checks.DELTA.scalar(delta),
        radius_scale=checks.RADIUS_SCALE.scalar(radius_scale),
        max_sweeps=jnp.int32(checks.whole_number("max_sweeps", max_sweeps, 1, 2**31 - 1)),
        grouping=grouping,
        confidence=confidence,
        known_rewards=bool(known_rewards),
    )
