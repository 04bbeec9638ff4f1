"""Reads the results of one folder, or joins those of several."""

import functools
import itertools
import json
import os
import warnings
from typing import TYPE_CHECKING

from jaxstruct._core import InputError, names
from jaxstruct._families import FAMILIES
from jaxstruct._io import format1, records
from jaxstruct._io.folders import index_of
from jaxstruct._io.format1 import SIZES, with_sizes
from jaxstruct._io.records import Record, Table
from jaxstruct._io.results import read_results, study_of
from jaxstruct._runtime.family import Family

if TYPE_CHECKING:
    import xarray

_NOT_AXES = (*records.NOT_SETTINGS, "keep", "record", "checkpoints", "encoding")


def load_results(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read what a command stored with `--out`, from the folder or its `results.nc`.

    Several are joined into one dataset of their measures. A setting in which they differ becomes an
    axis, combinations that none holds are NaN, and all are cut to the fewest runs. They are refused
    if one label stands for two things, or if runs that they share are not exactly equal.
    """
    if not more:
        return read_results(path)
    parts = {str(one): read_results(one) for one in (path, *more)}
    families = {family_of(data) if "run" in data.dims else None for data in parts.values()}
    if len(families) > 1 or (family := families.pop()) is None:
        raise InputError("only runs of one kind can be joined, such as those of regret and sweep")
    if len({data.sizes["time"] for data in parts.values()}) > 1:
        raise InputError("results with different numbers of checkpoints cannot be joined")
    contents = {name: index_of(data).contents for name, data in parts.items()}
    for first, second in itertools.combinations(parts, 2):
        if entry := records.conflict(contents[first], contents[second]):
            raise InputError(
                f"the {entry} in {first} is not that in {second}; give each a label of its own"
            )
    runs = min(data.sizes["run"] for data in parts.values())
    if any(data.sizes["run"] > runs for data in parts.values()):
        warnings.warn(f"only the first {runs:,} runs, which all have, are used", stacklevel=2)
    joined = _joined(family, {name: data.isel(run=slice(runs)) for name, data in parts.items()})
    labels = joined[family.subject].values.tolist()
    record = {"command": "sweep", family.subject: labels, "runs": runs}
    return joined.assign_attrs(study=json.dumps(record))


def family_of(data: "xarray.Dataset | xarray.DataArray") -> Family:
    return next(family for family in FAMILIES if family.subject in data.dims)


def recorded_in(data: "xarray.Dataset") -> list[str]:
    """Return the user's own measures that have one number for each run and checkpoint."""
    built_in = family_of(data).studies.variables
    curves = [str(name) for name, x in data.items() if x.dims[-2:] == ("run", "time")]
    return [name for name in curves if name not in built_in]


def _record(data: "xarray.Dataset") -> Record:
    """Return the settings that were given. A command's own record adds defaults to those."""
    if "index" not in data.attrs:
        return format1.upgraded(study_of(data))
    return index_of(data).record | {key: x for key, x in study_of(data).items() if key == "env"}


def _setting(family: Family, record: Record, key: str) -> object:
    """Return a fixed setting's value, or the default that a study's algorithms had for it."""
    if key in record:
        return records.label_of(record[key])
    listed = [Table.of(x).name for x in records.listed(record[family.subject])]
    own = [names.parameters(family.algorithms[x]) for x in listed if x in family.algorithms]
    defaults = {x[key] for x in own if key in x} or {family.defaults().get(key)}
    return "default" if len(defaults) > 1 or None in defaults else defaults.pop()


def _joined(family: Family, parts: dict[str, "xarray.Dataset"]) -> "xarray.Dataset":
    stored = {name: _record(data) for name, data in parts.items()}
    parts = {name: _measures(family, data) for name, data in parts.items()}
    others = {key for record in stored.values() for key in record} - {*_NOT_AXES, *family.kinds}
    labels: dict[str, list[object]] = {}
    for key in (*family.kinds, *sorted(others)):
        own = {
            name: x[key].values.tolist() if key in x.dims else [_setting(family, stored[name], key)]
            for name, x in parts.items()
        }
        if any(isinstance(x, str) for values in own.values() for x in values):
            own = {name: list(map(str, values)) for name, values in own.items()}
        distinct = list(dict.fromkeys(x for values in own.values() for x in values))
        if len(distinct) > 1 or key == "env" or any(key in x.dims for x in parts.values()):
            if any(key in recorded_in(x) for x in parts.values()):
                raise InputError(f"the results differ in {key}, which is also a measure's name")
            labels[key] = distinct
            parts = {name: _along(x, key, own[name]) for name, x in parts.items()}
    filled = {name: data.reindex(labels) for name, data in parts.items()}
    joined = functools.reduce(lambda x, y: x.combine_first(y), filled.values())
    for name, data in filled.items():
        if any((data[x].notnull() & (data[x] != joined[x])).any() for x in data.data_vars):
            raise InputError(f"{name} and another folder hold different runs under the same labels")
    joined = joined.transpose(*labels, "run", ...).drop_attrs()
    steps = joined["steps"].stack(setting=list(labels)).dropna("setting").values
    if (steps == steps[:, :1]).all():
        return joined.drop_vars("steps").assign_coords(time=steps[:, 0].astype(int))
    return joined.set_coords("steps")


def _measures(family: Family, data: "xarray.Dataset") -> "xarray.Dataset":
    """Keep the variables that reports use, with the checkpoints as one of them."""
    measures = [*family.reports.measures, *recorded_in(data)]
    data = with_sizes(data).reset_coords()
    if "steps" not in data:
        data = data.assign(steps=("time", data["time"].values)).drop_vars("time")
    axes = data[measures[0]].isel(run=0, time=0, drop=True)
    kept = data[[x for x in (*measures, *SIZES, "steps") if x in data.data_vars]].astype(float)
    return kept.assign(
        {x: kept[x].broadcast_like(axes) for x in (*SIZES, "steps") if x in kept.data_vars}
    )


def _along(data: "xarray.Dataset", key: str, labels: list[object]) -> "xarray.Dataset":
    return (
        data.assign_coords({key: labels}) if key in data.dims else data.expand_dims({key: labels})
    )
