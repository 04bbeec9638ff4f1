"""A JAX engine for online learning that exploits hidden equivalence structure.

The public interface is the names below. Modules whose names start with _ may change at any time.
"""

from jaxstruct import colme, envs, radii, theory
from jaxstruct._app.store import load_results
from jaxstruct._core.status import Status
from jaxstruct._engine.results import Run
from jaxstruct._engine.simulate import simulate, simulate_many
from jaxstruct._gradients.expected import expected, expected_regret, sensitivity
from jaxstruct._gradients.tuning import tune
from jaxstruct._learners.confidence import L1Set, confidence_set
from jaxstruct._learners.evi import evi
from jaxstruct._learners.protocol import Briefing, Budget, Learner, Plan, doubling
from jaxstruct._learners.ucrl import c_ucrl, c_ucrl_classes, c_ucrl_known, ucrl2, ucrl2_l
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.diameter import diameter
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
    "c_ucrl",
    "c_ucrl_classes",
    "c_ucrl_known",
    "colme",
    "confidence_set",
    "diameter",
    "doubling",
    "envs",
    "evi",
    "exact_classes",
    "expected",
    "expected_regret",
    "load_results",
    "misclustering",
    "pool",
    "radii",
    "relabel",
    "sensitivity",
    "similar",
    "simulate",
    "simulate_many",
    "soft_equivalence",
    "soft_pool",
    "solve",
    "sort_profiles",
    "theory",
    "tune",
    "ucrl2",
    "ucrl2_l",
]
