"""From a study to its cells. Everything is built and checked here, before any run."""

import functools
import itertools
from typing import Any

import jax
import numpy as np

from jaxstruct import bandits, colme
from jaxstruct._app import families, store
from jaxstruct._app.cells import Cell, Grid
from jaxstruct._app.edges import load_edges
from jaxstruct._app.entries import Entry
from jaxstruct._app.study import FAMILIES, Study
from jaxstruct._bandits import simulate as bandit_runs
from jaxstruct._colme import simulate as colme_runs
from jaxstruct._core.checks import InputError
from jaxstruct._mdp.model import one_mdp


class Expansion:
    """A study's `grid` of cells, and by label the `digests` of what its text does not pin down."""

    def __init__(self, study: Study, schedule: str) -> None:
        self._study, self._schedule = study, schedule
        self._settings: dict[str, families.Setting] = {}
        self._inputs: dict[str, list[Any]] = {}
        self._own: dict[str, tuple[Entry, list[Any]]] = {}
        self._graph = functools.cache(self._read_graph)
        points = [
            study.fixed | dict(zip(study.axes, values, strict=True))
            for values in itertools.product(*study.axes.values())
        ]
        points = [point | (point["env"].options if "env" in point else {}) for point in points]
        if np.ndim(count := study.fixed["checkpoints"]) == 0:  # every curve has as many points
            shortest = min(point["horizon"] for point in points)
            points = [point | {"checkpoints": min(count, shortest)} for point in points]
        made: dict[str, Cell] = {}
        cells = []
        for point in points:
            point = self._relevant(point)
            if (name := _identity(point)) not in made:
                made[name] = getattr(self, f"_{study.subject}_cell")(point)
            cells.append(made[name])
        if len({cell.times.size for cell in cells}) > 1:
            raise InputError("with several horizons, every checkpoint must be below the shortest")
        sizes = {key: len(values) for key, values in study.axes.items()}
        self.grid = Grid(sizes, cells, int(np.max(study.runs)))
        self.digests = {label: store.digest(built) for label, built in self._inputs.items()}
        self.digests |= {label: entry.digest(built) for label, (entry, built) in self._own.items()}

    def _relevant(self, point: dict[str, Any]) -> dict[str, Any]:
        """Without the parameters that this cell has no use for, so that equal cells look equal."""
        subject = self._study.subject
        used = {"env", subject, "seed", "checkpoints", *FAMILIES[subject][1]}
        own = point[subject].parameters().keys() - point[subject].options.keys()
        if "edges" not in point[subject].parameters():
            used -= {"edges", "degree"}
        used |= own | (point["env"].parameters().keys() if "env" in point else set())
        return {key: value for key, value in point.items() if key in used}

    def _algorithm(self, point: dict[str, Any], **more: Any) -> tuple[str, Any]:
        entry = point[self._study.subject]
        built = entry.build(point | entry.options | more)
        if entry.origin != "catalog":
            self._own.setdefault(f"{self._study.subject} {entry.label}", (entry, []))[1].append(
                built
            )
        return entry.label, built

    def _learner_cell(self, point: dict[str, Any]) -> Cell:
        env = point["env"]
        options = {key: point[key] for key in env.parameters() if key in point}
        if (name := _identity({"": env, **options})) not in self._settings:
            mdp = one_mdp(env.build(options))
            self._settings[name] = families.Setting(mdp)
            self._inputs.setdefault(f"env {env.label}", []).append((mdp, mdp.bernoulli))
        label, learner = self._algorithm(point)
        keys = ("seed", "horizon", "checkpoints", "relabel", "misclustering")
        try:
            return self._settings[name].cell(
                f"{label} on {env.label}",
                learner,
                self._schedule,
                **{key: point[key] for key in keys},
            )
        except InputError as error:
            raise InputError(f"{label} on {env.label}: {error}") from None

    def _read_graph(self, file: str, agents: int, degree: int, seed: int) -> Any:
        if not file:
            return colme.random_regular_graph(agents, degree, seed=seed)
        edges = self._inputs[f"edges {file}"] = [load_edges(self._study.folder / file)]
        return edges[0]

    def _variant_cell(self, point: dict[str, Any]) -> Cell:
        population = colme.gaussian(point["means"], point["sigma"], n_agents=point["agents"])
        graph = {}
        if "edges" in point:
            file = point["variant"].options.get("edges", point["edges"])
            graph["edges"] = self._graph(file, point["agents"], point["degree"], point["seed"])
        label, algorithm = self._algorithm(point, **graph)
        key, horizon = jax.random.key(point["seed"]), point["horizon"]
        job = colme_runs.make_job(
            key, population, algorithm, horizon, checkpoints=point["checkpoints"]
        )
        return families.colme_cell(label, job, self._schedule)

    def _policy_cell(self, point: dict[str, Any]) -> Cell:
        label, policy = self._algorithm(point)
        key, bandit = jax.random.key(point["seed"]), _bandit(point)
        job = bandit_runs.make_job(key, bandit, policy, point["horizon"], point["checkpoints"])
        return families.bandit_cell(label, job, self._schedule)


def _identity(point: dict[str, Any]) -> str:
    return repr(sorted((k, v.label if isinstance(v, Entry) else v) for k, v in point.items()))


def _bandit(point: dict[str, Any]) -> Any:
    rewards = point["rewards"].lower()
    if rewards not in ("gaussian", "bernoulli"):
        raise InputError(f"rewards must be gaussian or bernoulli, not {point['rewards']!r}")
    if bool(point["means"]) == bool(point["hard"]):
        raise InputError("a bandit needs either means, or hard, the number of arms of a hard one")
    if point["hard"]:
        if rewards != "gaussian" or point["sigma"] != 1:
            raise InputError("a hard bandit has Gaussian rewards with sigma 1")
        return bandits.hard_family(point["hard"], point["horizon"], best=point["best"])
    if rewards == "bernoulli":
        return bandits.bernoulli(point["means"])
    return bandits.gaussian(point["means"], point["sigma"])
