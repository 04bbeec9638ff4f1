"""Describes collaborative mean estimation to studies, gradients, reports and commands."""

from collections.abc import Callable
from operator import attrgetter
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme import graphs, limits
from jaxstruct._colme.algorithms import catalog
from jaxstruct._colme.algorithms.catalog import VARIANTS
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.simulation import populations, recorded
from jaxstruct._colme.simulation.results import AXES, Run
from jaxstruct._colme.simulation.simulate import EPSILONS, SIMULATOR, make_job, with_offset
from jaxstruct._colme.simulation.state import State, checked_algorithm
from jaxstruct._colme.view import ETA
from jaxstruct._core import checks
from jaxstruct._core.limits import HORIZON
from jaxstruct._runtime import CHECKPOINTS, Checkpoints, Job, family
from jaxstruct._runtime.family import Cell, Plot, Search, Setting
from jaxstruct._runtime.measures import Measure, Record, at_horizon


class _Settings(TypedDict):
    seed: int
    horizon: int
    checkpoints: int | list[int]
    agents: int
    means: list[float]
    sigma: float
    rates: NotRequired[list[float]]
    estimate_sigma: NotRequired[bool]
    degree: NotRequired[int]
    edges: NotRequired[np.ndarray | None]
    record: NotRequired[Record[State]]


def _population(settings: _Settings) -> populations.Population:
    size, rates = settings["agents"], None
    if (given := settings.get("rates")) is not None:
        rates = np.resize(checks.vector("rates", np.ravel(given), "rates", size), size)
    return populations.gaussian(settings["means"], settings["sigma"], n_agents=size, rates=rates)


def _check(settings: _Settings, build: Callable[..., Algorithm]) -> None:
    if "edges" not in settings:  # an algorithm on a graph needs the graph, which is slow to draw
        checked_algorithm(build(), settings["agents"], has_means=True)


def _cell(settings: _Settings, build: Callable[..., Algorithm], once: family.Once) -> Cell:
    population, graph = _population(settings), {}
    given = {"sigma": None} if settings.get("estimate_sigma") else {}
    if "edges" in settings:
        graph["edges"] = settings["edges"]
        if graph["edges"] is None:
            sizes = settings["agents"], settings["degree"]
            graph["edges"] = once(graphs.random_regular_graph, *sizes, seed=settings["seed"])
    job = make_job(
        jax.random.key(settings["seed"]),
        population,
        build(**graph, **given),
        settings["horizon"],
        checkpoints=settings["checkpoints"],
        record=settings.get("record"),
    )
    return Cell(job, {"class": len(settings["means"]), "epsilon": len(EPSILONS)})


def _measure_job(
    key: Array,
    population: populations.Population,
    algorithm: Algorithm,
    horizon: float,
    *,
    epsilon: ArrayLike | None = None,
    epsilons: npt.ArrayLike = EPSILONS,
    checkpoints: Checkpoints = CHECKPOINTS,
    class_time: bool = False,
    record: Record[State] | None = None,
    held_out: bool = False,
) -> Job:
    if held_out:
        population = recorded.held_out(population)
    elif not population.has_means:
        raise checks.InputError(
            "errors need the agents' true means: pass them to from_samples, or use "
            'measure="held_out_error", or held_out=True with a measure of your own'
        )
    elif type(population) is recorded.Recorded:  # or all runs would be one, and error bars 0
        population.check(checks.whole_number("horizon", horizon, 1, HORIZON), checks.floats(0))
        population = recorded.resampled(population)
    return make_job(
        key,
        population,
        algorithm,
        horizon,
        epsilons=epsilons if epsilon is None else checks.non_negative("epsilon").scalar(epsilon),
        checkpoints=checkpoints,
        class_time=class_time,
        record=record,
    )


_EPSILON = 0.01  # of "conv". Each ε costs a little at every step, so the others keep to this one.
_FINAL = {"checkpoints": 1, "epsilons": _EPSILON}
_MEASURES = {
    "conv": Measure(
        lambda run: run.overall.conv[0], _FINAL, censored=lambda run: run.overall.unsettled[0]
    ),
    "error": at_horizon("overall.error", epsilons=_EPSILON),
    "squared_error": Measure(lambda run: jnp.nanmean(run.by_agent.error**2), _FINAL),
    "mean_error": Measure(lambda run: jnp.nanmean(run.overall.error), {"epsilons": _EPSILON}),
    "held_out_error": Measure(attrgetter("held_out_error"), _FINAL | {"held_out": True}),
}
_NEEDS = {
    "recorded": "record=",
    "held_out_error": "held_out=True",
    **{f"{x}.class_time": "class_time=True" for x in ("overall", "by_class", "by_agent")},
    **dict.fromkeys(
        ("means", "class_means", "class_sizes", "overall", "by_class", "by_agent"),
        "the true means: pass them to from_samples",
    ),
}


COLME = family.Family(
    name="ColME",
    subject="variant",
    algorithms=VARIANTS,
    settings={
        **family.common_settings(horizon=2500, runs=20),
        "agents": Setting(200, "how many, unless --edges names them", (1, limits.AGENTS)),
        "means": Setting([0.2, 0.4, 0.8], "the classes' means, of which each agent draws one"),
        "sigma": Setting(0.5, "the samples' standard deviation"),
        "rates": Setting(
            None,
            "chances of a sample at a step, like 1,0.1, which the agents take in turn",
            kind=list,
        ),
        "estimate_sigma": Setting(None, "do not tell the agents sigma", needs="sigma", kind=bool),
        "degree": Setting(graphs.DEFAULT_DEGREE, "of the agents' random graph", needs="edges"),
        "edges": Setting("", "a graph as a file, two agent numbers a line, from 0", needs="edges"),
        "encoding": Setting(None, needs="edges", kind=str),
        "record": family.RECORD,
    },
    simulator=SIMULATOR,
    command=family.ForCommands(
        name="colme",
        purpose="compare ways of estimating means together, by default as in Asadi (2022)",
        flags={
            checks.DELTA: "the risk, in (0, 1)",
            checks.RADIUS_SCALE: "multiplies the confidence radii",
            ETA: "the largest gap between means within a class",
        },
    ),
    studies=family.ForStudies(
        cell=_cell, variables=Run.variables, coordinates={"epsilon": list(EPSILONS)}, check=_check
    ),
    reports=family.ForReports(
        measures=(*AXES, "messages"),
        plots=(Plot("precision", "Class estimation"), Plot("error", "Mean estimation", log=True)),
        columns=(*(f"conv_{epsilon}" for epsilon in EPSILONS), "messages"),
    ),
    gradients=family.ForGradients(
        environment_type=populations.Population,
        environment=_population,
        job=_measure_job,
        measures=_MEASURES,
        options=("checkpoints", "record", "epsilon", "epsilons", "class_time", "held_out"),
        needs=_NEEDS,
        finish=with_offset,
        settings={"horizon": None, "runs": 10, "epsilon": _EPSILON}
        | dict.fromkeys(("agents", "means", "sigma", "eta")),
        searches={
            "delta": Search((1e-4, 1e-3, 1e-2), catalog.DEFAULT_DELTA, (1e-6, 0.5)),
            "alpha": Search((0.0, 1.0, 4.0), 1.0, (0, 100), ("rr", "restricted")),
        },
    ),
)
