"""A JAX engine for online learning that exploits hidden equivalence structure.

The public interface is the names below. Modules whose names start with _ may change at any time.
"""

from jaxstruct import bandits, colme, concentration, envs, lower_bounds, measures, radii, theory
from jaxstruct._app.store import load_results
from jaxstruct._app.summaries import summarize
from jaxstruct._app.sweep import sweep
from jaxstruct._core.status import Status
from jaxstruct._engine.results import Run
from jaxstruct._engine.simulate import simulate, simulate_many
from jaxstruct._gradients.expected import expected, expected_regret, sensitivity
from jaxstruct._gradients.tuning import tune
from jaxstruct._learners.baselines import optimal_play, random_play
from jaxstruct._learners.confidence import L1Set, confidence_set
from jaxstruct._learners.evi import evi
from jaxstruct._learners.posterior import c_psrl_known, psrl
from jaxstruct._learners.protocol import Briefing, Budget, Learner, Plan, doubling
from jaxstruct._learners.ucrl import (
    c_ucrl,
    c_ucrl3_known,
    c_ucrl_classes,
    c_ucrl_known,
    kl_ucrl,
    ucrl2,
    ucrl2_l,
    ucrl2b,
    ucrl3,
)
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.diameter import diameter, one_way_diameter
from jaxstruct._mdp.discounted import solve_discounted
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.relabel import relabel
from jaxstruct._mdp.solve import solve
from jaxstruct._structure.classes import exact_classes
from jaxstruct._structure.clustering import approx_equivalence
from jaxstruct._structure.pooling import pool
from jaxstruct._structure.profiles import similar, sort_profiles
from jaxstruct._structure.quality import misclustering
from jaxstruct._structure.soft import soft_equivalence, soft_pool

__all__ = [
    "MDP",
    "Briefing",
    "Budget",
    "Counts",
    "L1Set",
    "Learner",
    "Plan",
    "Run",
    "Status",
    "approx_equivalence",
    "bandits",
    "c_psrl_known",
    "c_ucrl",
    "c_ucrl3_known",
    "c_ucrl_classes",
    "c_ucrl_known",
    "colme",
    "concentration",
    "confidence_set",
    "diameter",
    "doubling",
    "envs",
    "evi",
    "exact_classes",
    "expected",
    "expected_regret",
    "kl_ucrl",
    "load_results",
    "lower_bounds",
    "measures",
    "misclustering",
    "one_way_diameter",
    "optimal_play",
    "pool",
    "psrl",
    "radii",
    "random_play",
    "relabel",
    "sensitivity",
    "similar",
    "simulate",
    "simulate_many",
    "soft_equivalence",
    "soft_pool",
    "solve",
    "solve_discounted",
    "sort_profiles",
    "summarize",
    "sweep",
    "theory",
    "tune",
    "ucrl2",
    "ucrl2_l",
    "ucrl2b",
    "ucrl3",
]
