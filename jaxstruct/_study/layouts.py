"""How the results of a study are laid out in its dataset and in the record of its settings.

The `regret` and `colme` commands run ordinary studies, but their files have forms of their own.
"""

from typing import Any

import jax
import numpy as np

from jaxstruct._io.results import digest, labelled
from jaxstruct._mdp.engine.truth import DrawnMDPs
from jaxstruct._mdp.model import identity
from jaxstruct._mdp.structure.profiles import exact_classes
from jaxstruct._study.entries import Entry
from jaxstruct._study.expansion import Expansion, example_of
from jaxstruct._study.grid import Grid

_LATER_KEYS = (
    "discount",
    "gap_epsilon",
    "episode_length",
    "fresh_env",
    "lean",
    "printed_interval",
    "keep",
)


class Layout:
    """The layout of a sweep. A folder that holds another `record` is refused."""

    heading = ""  # a line that describes the setting, to print above the results

    def __init__(self, expansion: Expansion) -> None:
        self._study, self._expansion = expansion.study, expansion
        self.record = self._record()

    def _record(self) -> dict[str, Any]:
        precision = {"x64": jax.enable_x64.value}
        return self._study.record() | precision | {"sha256": self._expansion.digests}

    def dataset(self, grid: Grid, bounds: dict[str, Any]) -> Any:
        return self._labelled(grid, grid.variables() | bounds | grid.constants())

    def _labelled(self, grid: Grid, variables: dict[str, Any]) -> Any:
        labels = {key: _labels(values) for key, values in self._study.axes.items()}
        return labelled(variables, labels | grid.coordinates(), self.record)

    def _command_record(self, *keys: str) -> dict[str, Any]:
        """The algorithms, the sizes and those keys, with the defaults of any that are absent."""
        family, digests = self._study.family, self._expansion.digests
        settings = family.defaults() | self._study.record()
        keys = (family.subject, "horizon", "runs", "seed", "delta", "radius_scale", *keys)
        own_code = {name: x for name, x in digests.items() if name.startswith(family.subject)}
        record = {"command": family.command.name, **{key: settings[key] for key in keys}}
        return record | {"sha256": own_code} if own_code else record


class RegretLayout(Layout):
    """One environment, which has no axis, and timings."""

    def _record(self) -> dict[str, Any]:
        truth = self._expansion.cells[0].job.environment
        self._mdp = example_of(truth.draw if isinstance(truth, DrawnMDPs) else truth.mdp)
        record = self._command_record("alpha", "relabel", "growth")
        # The earliest files lack the key, and a learner's own default holds unless it is given.
        if "growth" not in self._study.fixed or (
            record["growth"] == 1 and not self._has_own_growth()
        ):
            del record["growth"]
        given = self._study.record()
        record |= {key: given[key] for key in _LATER_KEYS if key in given}
        mdp = identity(self._mdp)
        hashed = digest(mdp, True) if mdp.bernoulli else digest(mdp)
        return record | {"env": self._study.axes["env"][0].label, "env_sha256": hashed}

    def _has_own_growth(self) -> bool:
        return any(
            x.origin == "catalog" and x.parameters().get("growth", 1) != 1
            for x in self._study.axes["learner"]
        )

    def dataset(self, grid: Grid, bounds: dict[str, Any]) -> Any:
        data = self._labelled(grid, grid.timings() | grid.variables() | bounds | grid.constants())
        data, mdp = data.isel(env=0, drop=True).drop_vars("gain"), self._mdp
        if data["left_confidence_set"].notnull().all():
            data["left_confidence_set"] = data["left_confidence_set"].astype(bool)
        gain, classes = (
            self._expansion.cells[0].constants["gain"],
            int(np.max(np.asarray(exact_classes(mdp)))) + 1,
        )
        facts = f"{classes:,} classes, gain {gain:.6g}"
        if length := mdp.episode_length:
            facts = f"{classes:,} classes, best return {length * gain:.6g} in {length:,} steps"
        if self.record.get("fresh_env"):
            facts = "a fresh one for each run"
        sizes = f"{mdp.n_states:,} states, {mdp.n_actions:,} actions"
        self.heading = f"{self.record['env']}: {sizes}, {facts}; {_sizes(self.record)}"
        return data.assign_attrs(gain=gain, classes=classes)


class ColmeLayout(Layout):
    """One population, whose class sizes all variants share, and timings."""

    def _record(self) -> dict[str, Any]:
        record = self._command_record("agents", "means", "sigma", "eta")
        record |= {
            x: self._study.fixed[x] for x in ("rates", "estimate_sigma") if x in self._study.fixed
        }
        graphs = [getattr(cell.job.algorithm, "graph", None) for cell in self._expansion.cells]
        drawn = next((graph.T for graph in graphs if graph is not None), None)
        from_file = self._expansion.digests.get(f"edges {self._study.fixed['edges']}")
        return record | {"graph_sha256": from_file or digest(drawn)}

    def dataset(self, grid: Grid, bounds: dict[str, Any]) -> Any:
        data, record = self._labelled(grid, grid.timings() | grid.variables()), self.record
        data["class_size"] = data["class_size"].isel(variant=0, drop=True)
        self.heading = (
            f"{record['agents']:,} agents, means {', '.join(map(str, record['means']))}, "
            f"sigma {record['sigma']:g}; {_sizes(record)}"
        )
        return data.assign_coords(class_mean=("class", record["means"]))


def _sizes(record: dict[str, Any]) -> str:
    return f"{record['runs']:,} runs of {record['horizon']:,} steps"


def _labels(values: list[Any]) -> Any:
    if isinstance(values[0], Entry):
        return [entry.label for entry in values]
    if isinstance(values[0], list):
        return [", ".join(f"{x:g}" for x in value) for value in values]
    return np.array(values)
