"""How the results of a study are laid out in its dataset and in the record of its settings.

The `regret` and `colme` commands run ordinary studies, but their files have forms of their own.
"""

from typing import Any

import jax
import numpy as np

from jaxstruct._io.results import digest, labelled
from jaxstruct._mdp.model import identity
from jaxstruct._mdp.structure.profiles import exact_classes
from jaxstruct._study.entries import Entry
from jaxstruct._study.expansion import Expansion
from jaxstruct._study.grid import Grid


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
        record = {"command": family.command, **{key: settings[key] for key in keys}}
        return record | {"sha256": own_code} if own_code else record


class RegretLayout(Layout):
    """One MDP, which has no axis, and timings."""

    def _record(self) -> dict[str, Any]:
        mdp = identity(self._expansion.cells[0].job.environment.mdp)
        record = self._command_record("alpha", "relabel", "growth")
        if record["growth"] == 1:  # the earliest files lack the key
            del record["growth"]
        hashed = digest(mdp, True) if mdp.bernoulli else digest(mdp)
        return record | {"env": self._study.axes["env"][0].label, "env_sha256": hashed}

    def dataset(self, grid: Grid, bounds: dict[str, Any]) -> Any:
        truth = self._expansion.cells[0].job.environment
        data = self._labelled(grid, grid.timings() | grid.variables() | bounds)
        data = data.isel(env=0, drop=True)
        if data["left_confidence_set"].notnull().all():
            data["left_confidence_set"] = data["left_confidence_set"].astype(bool)
        classes = int(np.max(np.asarray(exact_classes(truth.mdp)))) + 1
        self.heading = (
            f"{self.record['env']}: {truth.mdp.n_states:,} states, {truth.mdp.n_actions:,} "
            f"actions, {classes:,} classes, gain {truth.exact_gain():.6g}; {_sizes(self.record)}"
        )
        return data.assign_attrs(gain=truth.exact_gain(), classes=classes)


class ColmeLayout(Layout):
    """One population, whose class sizes all variants share, and timings."""

    def _record(self) -> dict[str, Any]:
        record = self._command_record("agents", "means", "sigma", "eta")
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
