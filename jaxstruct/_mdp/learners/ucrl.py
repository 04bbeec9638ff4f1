"""UCRL2 and its successors: C-UCRL with one class for each pair, and other confidence sets.

They take the arguments that `c_ucrl` describes.
"""

from jax.typing import ArrayLike

from jaxstruct._core.calls import constructs
from jaxstruct._mdp.learners.box_sets import UCRL3_SETS, ucrl2b_set
from jaxstruct._mdp.learners.c_ucrl import UCRL, KnownProfiles, known_profiles, ucrl_with
from jaxstruct._mdp.learners.grouping import NoPooling
from jaxstruct._mdp.learners.kl_sets import kl_set
from jaxstruct._mdp.learners.l1_sets import jaksch_set, laplace_set
from jaxstruct._mdp.learners.planner import Planner
from jaxstruct._mdp.radii import DEFAULT_DELTA
from jaxstruct._mdp.solvers.evi import FEW_SWEEPS, MAX_SWEEPS
from jaxstruct._mdp.structure.profiles import BOTH, Profiles


@constructs(UCRL, confidence=jaksch_set, grouping=NoPooling)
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
    return ucrl_with(jaksch_set, delta, radius_scale, known_rewards, growth, max_sweeps, discount)


@constructs(UCRL, confidence=laplace_set, grouping=NoPooling)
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
    return ucrl_with(laplace_set, delta, radius_scale, known_rewards, growth, max_sweeps, discount)


@constructs(UCRL, confidence=tuple(UCRL3_SETS.values()), grouping=NoPooling)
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
    return ucrl_with(rule, delta, radius_scale, known_rewards, growth, max_sweeps, discount)


@constructs(
    UCRL, confidence=tuple(UCRL3_SETS.values()), minimal_support=False, grouping=KnownProfiles
)
def c_ucrl3_known(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    classes: ArrayLike | None = None,
    profiles: Profiles | ArrayLike | None = None,
    by: str = BOTH,
    printed_interval: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = FEW_SWEEPS,
    discount: ArrayLike = 1.0,
) -> Planner:
    """UCRL3 on counts pooled as in `c_ucrl_known`, whose arguments it takes."""
    rule = UCRL3_SETS[False, bool(printed_interval)]
    learner = ucrl_with(rule, delta, radius_scale, known_rewards, growth, max_sweeps, discount)
    return learner.with_grouping(known_profiles(classes, profiles, by=by))


@constructs(UCRL, confidence=kl_set, grouping=NoPooling)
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
    return ucrl_with(kl_set, delta, radius_scale, known_rewards, growth, max_sweeps, discount)


@constructs(UCRL, confidence=ucrl2b_set, grouping=NoPooling)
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
    return ucrl_with(ucrl2b_set, delta, radius_scale, known_rewards, growth, max_sweeps, discount)
