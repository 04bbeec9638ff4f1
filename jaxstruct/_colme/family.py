"""Describes collaborative mean estimation to studies, gradients, reports and commands."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from jaxstruct._colme import algorithms, graphs, limits, populations, strategies, weightings
from jaxstruct._colme.algorithms import collaborative
from jaxstruct._colme.online import checked_algorithm
from jaxstruct._colme.simulate import EPSILONS, SIMULATOR, make_job
from jaxstruct._colme.view import ETA
from jaxstruct._core import checks
from jaxstruct._runtime import CHECKPOINTS, Job, family
from jaxstruct._runtime.family import Cell, Plot, Search, Setting, Variable

GRAPH_VARIANTS = {"b-colme": algorithms.b_colme, "c-colme": algorithms.c_colme}
VARIANTS: dict[str, Callable[..., Any]] = {
    "rr": partial(collaborative, strategy=strategies.round_robin),
    "restricted": collaborative,
    "soft": partial(collaborative, weighting=weightings.soft_weighting),
    "aggressive": partial(collaborative, weighting=weightings.aggressive_weighting),
    "eta-colme": partial(collaborative, weighting=weightings.class_uniform_weighting),
    "local": algorithms.local,
    "oracle": algorithms.oracle,
    **GRAPH_VARIANTS,
}
_AXES = {"error": "time", "precision": "time", "conv": "epsilon", "unsettled": "epsilon"}


def _population(settings: family.Settings) -> populations.Population:
    return populations.gaussian(settings["means"], settings["sigma"], n_agents=settings["agents"])


def _check(settings: family.Settings, build: family.Build) -> None:
    if "edges" not in settings:  # an algorithm on a graph needs the graph, which is slow to draw
        checked_algorithm(build(), settings["agents"], has_means=True)


def _cell(settings: family.Settings, build: family.Build, once: family.Once) -> Cell:
    population, graph = _population(settings), {}
    if "edges" in settings:
        graph["edges"] = settings["edges"]
        if graph["edges"] is None:
            sizes = settings["agents"], settings["degree"]
            graph["edges"] = once(graphs.random_regular_graph, *sizes, seed=settings["seed"])
    key, horizon = jax.random.key(settings["seed"]), settings["horizon"]
    job = make_job(key, population, build(**graph), horizon, EPSILONS, settings["checkpoints"])
    return Cell(job, {"class": len(settings["means"]), "epsilon": len(EPSILONS)})


def _measure_job(
    key: Any, population: Any, algorithm: Any, horizon: float, measure: str, epsilon: Any
) -> Job:
    if population.levels is None:
        raise checks.InputError("errors need the agents' true means: pass them to from_samples")
    epsilons = checks.non_negative("epsilon").scalar(epsilon)
    checkpoints = CHECKPOINTS if measure == "mean_error" else 1
    return make_job(key, population, algorithm, horizon, epsilons, checkpoints)


def _variables() -> dict[str, Variable]:
    found = {}
    for name, axis in _AXES.items():
        found[name] = Variable(attrgetter(f"overall.{name}"), (axis,))
        found[f"class_{name}"] = Variable(attrgetter(f"by_class.{name}"), ("class", axis))
    return found | {
        "conv_sd": Variable(lambda run: run.by_agent.conv.std(1, dtype=float), ("epsilon",), float),
        "class_size": Variable(attrgetter("class_sizes"), ("class",), np.int32),
    }


COLME = family.Family(
    name="ColME",
    command="colme",
    purpose="compare ways of estimating means together, by default as in Asadi (2022)",
    subject="variant",
    algorithms=VARIANTS,
    settings={
        **family.common_settings(horizon=2500, runs=20),
        "agents": Setting(200, "how many, unless --edges names them", (1, limits.AGENTS)),
        "means": Setting([0.2, 0.4, 0.8], "the classes' means, of which each agent draws one"),
        "sigma": Setting(0.5, "the samples' standard deviation"),
        "degree": Setting(graphs.DEFAULT_DEGREE, "of the agents' random graph", needs="edges"),
        "edges": Setting("", "a graph as a file, two agent numbers a line, from 0", needs="edges"),
        "encoding": Setting(None, needs="edges", kind=str),
    },
    flags={
        checks.DELTA: "the risk, in (0, 1)",
        checks.RADIUS_SCALE: "multiplies the confidence radii",
        ETA: "the largest gap between means within a class",
    },
    environment_type=populations.Population,
    environment=_population,
    check=_check,
    cell=_cell,
    simulator=SIMULATOR,
    variables=_variables(),
    coordinates={"epsilon": list(EPSILONS)},
    reported=tuple(_AXES),
    table_columns=tuple(f"conv_{epsilon}" for epsilon in EPSILONS),
    plots=(Plot("precision", "Class estimation"), Plot("error", "Mean estimation", log=True)),
    measures={
        "conv": lambda run: run.overall.conv[0],
        "error": family.at_horizon("overall.error"),
        "mean_error": lambda run: run.overall.error.mean(),
    },
    measure_job=_measure_job,
    gradient_settings={"horizon": None, "runs": 10}
    | dict.fromkeys(("agents", "means", "sigma", "eta", "epsilon")),
    searches={
        "delta": Search((1e-4, 1e-3, 1e-2), algorithms.DEFAULT_DELTA, (1e-6, 0.5)),
        "alpha": Search((0.0, 1.0, 4.0), 1.0, (0, 100), ("rr", "restricted")),
    },
)
