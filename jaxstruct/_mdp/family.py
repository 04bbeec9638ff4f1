"""Describes learning in MDPs to studies, gradients, reports and commands."""

import dataclasses
from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import jax
import numpy as np

from jaxstruct._core import checks
from jaxstruct._mdp import theory
from jaxstruct._mdp.engine import jobs
from jaxstruct._mdp.engine.run import Request
from jaxstruct._mdp.engine.simulate import SIMULATOR
from jaxstruct._mdp.engine.truth import find_truth
from jaxstruct._mdp.learners import baselines, posterior, ucrl
from jaxstruct._mdp.model import MDP, centred
from jaxstruct._mdp.protocol import GROWTH, Learner
from jaxstruct._mdp.radii import DEFAULT_DELTA
from jaxstruct._mdp.solvers.diameter import diameter, one_way_diameter
from jaxstruct._mdp.structure.clustering import ALPHA, DEFAULT_ALPHA
from jaxstruct._mdp.structure.profiles import exact_classes
from jaxstruct._runtime import Job, checkpoint_times, family
from jaxstruct._runtime.family import Cell, Search, Setting, Variable

LEARNERS: dict[str, Callable[..., Learner]] = {
    "ucrl2": ucrl.ucrl2,
    "ucrl2-l": ucrl.ucrl2_l,
    "c-ucrl-known": ucrl.c_ucrl_known,
    "c-ucrl-classes": ucrl.c_ucrl_classes,
    "c-ucrl": ucrl.c_ucrl,
    "ucrl2b": ucrl.ucrl2b,
    "kl-ucrl": ucrl.kl_ucrl,
    "ucrl3": ucrl.ucrl3,
    "c-ucrl3-known": ucrl.c_ucrl3_known,
    "psrl": posterior.psrl,
    "c-psrl-known": posterior.c_psrl_known,
    "random": baselines.random_play,
    "optimal": baselines.optimal_play,
}
_CAVEAT = (
    "c-ucrl's radius has no coverage guarantee, and much of its lead is narrowness, not structure:"
    "\ncompare with ucrl2-l at a radius scale of 0.2."
)
_REGRETS = ("regret", "pseudo_regret")
_MISCLUSTERING = ("misclustering_ratio", "misclustering_bias")
_VARIABLES = {
    **{name: Variable(attrgetter(name), ("time",)) for name in _REGRETS},
    **{x: Variable(attrgetter(x), ("time",), needs="misclustering") for x in _MISCLUSTERING},
    **{name: Variable(attrgetter(name), dtype=np.int32) for name in ("episodes", "cap_hits")},
    "left_confidence_set": Variable(attrgetter("left_confidence_set")),
}


def _cell(settings: family.Settings, build: family.Build, once: family.Once) -> Cell:
    mdp, learner = settings["env"], build()
    request = Request(
        times=checkpoint_times(settings["checkpoints"], settings["horizon"]),
        coverage=True,
        coverage_as_float=True,
        misclustering=settings["misclustering"],
        relabel=settings["relabel"],
    )
    truth = once(find_truth, mdp, False)
    if jobs.needs_classes(learner, request):
        truth = dataclasses.replace(truth, classes=once(exact_classes, mdp))
    job = Job(jax.random.key(settings["seed"]), truth, learner, request)
    return Cell(job, constants={"gain": truth.exact_gain()})


def _bounds(job: Job, once: family.Once) -> dict[str, np.ndarray]:
    mdp, learner, times = job.environment.mdp, job.algorithm, np.asarray(job.request.times)
    two_way, one_way = float(once(diameter, mdp)), float(once(one_way_diameter, mdp))
    (states, actions), found = mdp.rewards.shape, {}
    if actions > 1 and 1 <= one_way < np.inf:
        found["lower_bound"] = theory.mdp_average_regret(
            times, n_actions=actions, delta0=1 / one_way, delta1=1 / one_way
        )
    kinds = {jax.tree.structure(f()): f for f in (ucrl.ucrl2, ucrl.ucrl2_l, ucrl.c_ucrl_known)}
    kind = kinds.get(jax.tree.structure(learner))
    if kind and two_way < np.inf and learner.radius_scale == 1 and learner.growth == 1:
        sizes: dict = {"n_states": states, "diameter": two_way}
        if kind is ucrl.ucrl2:
            found["upper_bound"] = theory.ucrl2_regret_bound(
                times, n_actions=actions, delta=learner.delta, **sizes
            )
        elif learner.delta < 0.25:  # UCRL2-L is C-UCRL with one class per pair
            pooled = kind is ucrl.c_ucrl_known
            classes = once(exact_classes, mdp).max() + 1 if pooled else states * actions
            found["upper_bound"] = theory.c_ucrl_regret_bound(
                times, n_classes=classes, delta=4 * learner.delta, **sizes
            )
    span = np.ptp(np.asarray(centred(mdp).reward_range))
    return {name: span * np.asarray(curve) for name, curve in found.items()}


def _notes(data: Any, learners: list[str]) -> list[str]:
    totals = data[["cap_hits", "episodes"]].sum(set(data["episodes"].dims) - {"learner"})
    shares = 100 * (totals["cap_hits"] / totals["episodes"]).to_series()
    capped = "\n".join(
        f"{name}: planning stopped at its sweep cap in {share:.3g}% of the episodes."
        for name, share in shares[shares > 0].items()
    )
    return [note for note in (capped, _CAVEAT if "c-ucrl" in learners else "") if note]


def _measure_job(key: Any, mdp: MDP, learner: Any, horizon: float, measure: str, _: Any) -> Job:
    return jobs.make_job(key, mdp, learner, horizon, 1, misclustering=measure in _MISCLUSTERING)


MDPS = family.Family(
    name="MDPs",
    command="regret",
    purpose="compare learners' regret in one MDP",
    subject="learner",
    algorithms=LEARNERS,
    settings={
        **family.common_settings(horizon=100_000, runs=100),
        "relabel": Setting(False, "renumber states and actions at random in each run"),
        "misclustering": Setting(False),
    },
    flags={
        checks.DELTA: "the risk, in (0, 1)",
        checks.RADIUS_SCALE: "multiplies the confidence radii",
        ALPHA: "c-ucrl merges classes only if their samples per member are within this factor",
        GROWTH: "an episode ends once a count has grown by this share",
    },
    takes_mdp=True,
    environment_type=MDP,
    environment=itemgetter("env"),
    check=lambda settings, build: jobs.check_learner(settings["env"], build(), settings["relabel"]),
    cell=_cell,
    simulator=SIMULATOR,
    bounds=_bounds,
    variables=_VARIABLES,
    reported=tuple(_VARIABLES),
    plots=(family.Plot("regret"),),
    notes=_notes,
    measures={name: family.at_horizon(name) for name in _REGRETS + _MISCLUSTERING},
    measure_job=_measure_job,
    gradient_settings={"horizon": 20_000, "runs": 200},
    searches={
        "delta": Search((0.005, 0.05, 0.3), DEFAULT_DELTA, (1e-6, 0.5)),
        "alpha": Search((1.5, 2.0, 4.0, 8.0, 16.0), DEFAULT_ALPHA, (1, 1000)),
    },
)
