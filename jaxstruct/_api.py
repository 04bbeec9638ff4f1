"""The public names of the package. It reads these imports, and runs each when it is needed."""

from jaxstruct import (
    bandits,
    colme,
    concentration,
    envs,
    lower_bounds,
    measures,
    plots,
    radii,
    teams,
    theory,
)
from jaxstruct._gradients.expected import Sensitivity, expected, expected_regret, sensitivity
from jaxstruct._gradients.tuning import Tuned, tune
from jaxstruct._io.combined import load_results
from jaxstruct._live.agent import Agent
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.engine.results import Run, Trace
from jaxstruct._mdp.engine.state import State
from jaxstruct._mdp.episode_rule import Budget, doubling
from jaxstruct._mdp.episodes import episodic
from jaxstruct._mdp.learners.baselines import optimal_play, random_play
from jaxstruct._mdp.learners.c_ucrl import (
    c_ucrl,
    c_ucrl_classes,
    c_ucrl_known,
    known_classes,
    known_profiles,
    learned_classes,
)
from jaxstruct._mdp.learners.frontier import (
    c_frontier,
    c_frontier_known,
    c_frontier_moves,
    frontier,
)
from jaxstruct._mdp.learners.grouping import Grouping
from jaxstruct._mdp.learners.imed import imed_rl
from jaxstruct._mdp.learners.l1_sets import L1Set, confidence_set
from jaxstruct._mdp.learners.moves import learned_moves
from jaxstruct._mdp.learners.planner import Planner
from jaxstruct._mdp.learners.posterior import c_psrl_known, psrl
from jaxstruct._mdp.learners.q_learning import optimistic_q, q_learning
from jaxstruct._mdp.learners.ucbvi import ucbvi
from jaxstruct._mdp.learners.ucrl import (
    c_ucrl3_known,
    kl_ucrl,
    ucrl2,
    ucrl2_l,
    ucrl2b,
    ucrl3,
)
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.protocol import Briefing, Learner, Plan, StepLearner
from jaxstruct._mdp.relabel import relabel
from jaxstruct._mdp.simulation.simulate import advance, init, simulate, simulate_many
from jaxstruct._mdp.solvers.average import Solution, solve
from jaxstruct._mdp.solvers.diameter import diameter, one_way_diameter
from jaxstruct._mdp.solvers.discounted import DiscountedSolution, solve_discounted
from jaxstruct._mdp.solvers.episodic import EpisodicSolution, solve_episodic
from jaxstruct._mdp.solvers.evi import OptimisticSolution, evi
from jaxstruct._mdp.solvers.policies import evaluate
from jaxstruct._mdp.structure.approx_equivalence import approx_equivalence
from jaxstruct._mdp.structure.pooling import Estimate, pool
from jaxstruct._mdp.structure.profiles import Profiles, exact_classes, similar, sort_profiles
from jaxstruct._mdp.structure.quality import misclustering
from jaxstruct._mdp.structure.soft import soft_equivalence, soft_pool
from jaxstruct._report.summaries import summarize
from jaxstruct._report.sweep import sweep
from jaxstruct._runtime.status import Status

__all__ = [
    "MDP", "relabel", "solve", "Solution", "solve_discounted", "DiscountedSolution", "diameter",
    "one_way_diameter", "episodic", "solve_episodic", "EpisodicSolution", "evaluate",
    "simulate", "simulate_many", "init", "advance", "State", "Agent", "Run", "Trace", "Status",
    "sweep", "load_results", "summarize",
    "ucrl2", "ucrl2_l", "ucrl2b", "ucrl3", "kl_ucrl", "psrl", "random_play", "optimal_play",
    "c_ucrl", "c_ucrl_classes", "c_ucrl_known", "c_ucrl3_known", "c_psrl_known",
    "frontier", "c_frontier", "c_frontier_known", "c_frontier_moves",
    "ucbvi", "optimistic_q", "q_learning", "imed_rl",
    "Learner", "StepLearner", "Briefing", "Counts", "Plan", "Budget", "doubling",
    "Planner", "Grouping", "known_classes", "known_profiles", "learned_classes", "learned_moves",
    "pool", "Estimate", "confidence_set", "L1Set", "evi", "OptimisticSolution",
    "sort_profiles", "Profiles", "similar", "exact_classes", "approx_equivalence", "misclustering",
    "expected", "expected_regret", "sensitivity", "Sensitivity", "tune", "Tuned",
    "soft_equivalence", "soft_pool",
    "bandits", "colme", "concentration", "envs", "lower_bounds", "measures", "plots", "radii",
    "teams",
    "theory",
]  # fmt: skip
