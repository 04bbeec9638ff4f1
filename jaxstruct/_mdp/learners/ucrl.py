"""The optimistic learners, from UCRL2 to C-UCRL. Equation numbers are those of Asadi (2022).

All take these arguments:
    delta: The risk δ, in (0, 1). Traced.
    radius_scale: Multiplies both planning radii; below 1 it voids any guarantee. Traced.
    growth: An episode ends once a count has grown by this share; 1 is doubling. Traced.
    known_rewards: Tell the learner the mean rewards (Remark 3).
    max_sweeps: EVI's cap in each episode.
    discount: Multiplies the next state's value in planning. Traced.
"""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, static
from jaxstruct._mdp.learners.box_sets import UCRL3_SETS, ucrl2b_set
from jaxstruct._mdp.learners.grouping import (
    NoPooling,
    known_classes,
    known_profiles,
    learned_classes,
)
from jaxstruct._mdp.learners.kl_sets import kl_set
from jaxstruct._mdp.learners.l1_sets import jaksch_set, laplace_set, weighted_laplace_set
from jaxstruct._mdp.learners.planner import Planner, planner_fields
from jaxstruct._mdp.radii import DEFAULT_DELTA
from jaxstruct._mdp.solvers.evi import FEW_SWEEPS, MAX_SWEEPS
from jaxstruct._mdp.structure.clustering import DEFAULT_ALPHA
from jaxstruct._mdp.structure.pooling import Estimate

# Builds a confidence set from the estimate, the time, δ and the scale of the radii.
SetRule = Callable[[Estimate, Array, Array, Array], Any]


class Optimist(Planner):
    """Plans for the best MDP in a confidence set."""

    delta: Array
    radius_scale: Array
    confidence: SetRule = static(None)

    def is_valid(self) -> ArrayLike:
        own = checks.DELTA.holds(self.delta) & checks.RADIUS_SCALE.holds(self.radius_scale)
        return own & super().is_valid()

    @property
    def _limits_pairs(self) -> bool:
        return self.grouping.per_pair

    @property
    def _plans_alike(self) -> bool:
        return True

    @property
    def _reads_ragged_counts(self) -> bool:
        return isinstance(self.grouping, NoPooling) and self.confidence in (laplace_set, jaksch_set)

    def model(self, key: Array, estimate: Estimate, fixed: None, time: Array) -> Any:
        return self.confidence(estimate, time, self.delta, self.radius_scale)


def _optimist(rule: SetRule, delta: ArrayLike, radius_scale: ArrayLike, *shared: Any) -> Planner:
    delta, scale = checks.DELTA.scalar(delta), checks.RADIUS_SCALE.scalar(radius_scale)
    return Optimist(delta=delta, radius_scale=scale, confidence=rule, **planner_fields(*shared))


def ucrl2(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
    discount: ArrayLike = 1.0,
) -> Planner:
    """UCRL2 (Jaksch, Ortner and Auer, 2010), with the L1 radius √(14 S ln(2At/δ) / n)."""
    return _optimist(jaksch_set, delta, radius_scale, known_rewards, growth, max_sweeps, discount)


def ucrl2_l(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
    discount: ArrayLike = 1.0,
) -> Planner:
    """UCRL2-L: UCRL2 with the tighter, time-uniform Laplace radii of Asadi (2022), (3.2)."""
    return _optimist(laplace_set, delta, radius_scale, known_rewards, growth, max_sweeps, discount)


def c_ucrl_known(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    classes: Any = None,
    profiles: Any = None,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
    discount: ArrayLike = 1.0,
) -> Planner:
    """C-UCRL told the classes and profiles (Algorithm 7), with the pooled radius (3.6).

    Args:
        classes: [S, A] labels to use in place of the true classes; they may be wrong.
        profiles: [S, A, k] each pair's likeliest successors in order, in place of the true ones.
    """
    learner = _optimist(
        laplace_set, delta, radius_scale, known_rewards, growth, max_sweeps, discount
    )
    return learner.with_grouping(known_profiles(classes, profiles))


def c_ucrl_classes(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    classes: Any = None,
    weighted: bool = True,
    highest_index_first: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
    discount: ArrayLike = 1.0,
) -> Planner:
    """C-UCRL told the classes only. It estimates profiles (3.8) and uses the radius (3.9).

    (3.9) bounds the sorted profile but not its order, and splits δ over classes where its proof
    needs pairs. So the true MDP can leave the set: `coverage=True` measures how often.

    Args:
        classes: [S, A] labels to use in place of the true classes; they may be wrong.
        weighted: False uses β at the class's count, which has no coverage guarantee.
        highest_index_first: See `sort_profiles`.
    """
    grouping = known_classes(classes, highest_index_first=highest_index_first)
    rule = weighted_laplace_set if weighted else laplace_set
    learner = _optimist(rule, delta, radius_scale, known_rewards, growth, max_sweeps, discount)
    return learner.with_grouping(grouping)


def c_ucrl(
    delta: ArrayLike = DEFAULT_DELTA,
    alpha: ArrayLike = DEFAULT_ALPHA,
    *,
    weighted: bool = False,
    weighted_clustering: bool = False,
    nearest_first: bool = False,
    check_members: bool = True,
    highest_index_first: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
    discount: ArrayLike = 1.0,
    printed_rule: bool = False,
    remark9: bool = True,
) -> Planner:
    """C-UCRL told nothing (Algorithm 8): it runs `approx_equivalence` before each episode.

    The default radius, β at the cluster's count, is that of the thesis's experiments. It has NO
    coverage guarantee, and much of this learner's advantage comes from its narrowness, not from
    structure. Compare with `ucrl2_l(radius_scale=0.2)`.

    Args:
        alpha: Merge clusters only if their samples per member are within this factor. Traced.
        weighted: Plan with the count-weighted radius (3.9).
        weighted_clustering: Cluster with the count-weighted radius (3.13).
        nearest_first: See `approx_equivalence`. `printed_rule` is another name for this.
        check_members: See `approx_equivalence`. `remark9` is another name for this.
        highest_index_first: See `sort_profiles`.
    """
    grouping = learned_classes(
        alpha,
        weighted=weighted_clustering,
        nearest_first=nearest_first or printed_rule,
        check_members=check_members and remark9,
        highest_index_first=highest_index_first,
    )
    rule = weighted_laplace_set if weighted else laplace_set
    learner = _optimist(rule, delta, radius_scale, known_rewards, growth, max_sweeps, discount)
    return learner.with_grouping(grouping)


def ucrl3(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    minimal_support: bool = False,
    printed_interval: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = FEW_SWEEPS,
    discount: ArrayLike = 1.0,
) -> Planner:
    """UCRL3 (Bourel, Maillard and Talebi, 2020). It is told nothing.

    Each probability has its own time-uniform interval, `concentration.bernstein_interval`, and EVI
    leaves out the unseen successors that could add little.

    Args:
        minimal_support: Leave out all but the best of them, as statisticalrl-learners 2.2507 does.
            Its plans are then not optimistic.
        printed_interval: Use the interval as published, which is too tight above ½.
    """
    rule = UCRL3_SETS[bool(minimal_support), bool(printed_interval)]
    return _optimist(rule, delta, radius_scale, known_rewards, growth, max_sweeps, discount)


def c_ucrl3_known(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    classes: Any = None,
    profiles: Any = None,
    printed_interval: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = FEW_SWEEPS,
    discount: ArrayLike = 1.0,
) -> Planner:
    """UCRL3 on counts pooled as in `c_ucrl_known`, whose arguments it takes."""
    rule = UCRL3_SETS[False, bool(printed_interval)]
    learner = _optimist(rule, delta, radius_scale, known_rewards, growth, max_sweeps, discount)
    return learner.with_grouping(known_profiles(classes, profiles))


def kl_ucrl(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
    discount: ArrayLike = 1.0,
) -> Planner:
    """KL-UCRL (Filippi, Cappé and Garivier, 2010): Kullback-Leibler balls. It is told nothing."""
    return _optimist(kl_set, delta, radius_scale, known_rewards, growth, max_sweeps, discount)


def ucrl2b(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = MAX_SWEEPS,
    discount: ArrayLike = 1.0,
) -> Planner:
    """UCRL2B (Fruit, Pirotta and Lazaric, 2020): Bernstein intervals. It is told nothing."""
    return _optimist(ucrl2b_set, delta, radius_scale, known_rewards, growth, max_sweeps, discount)
