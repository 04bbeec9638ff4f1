"""Reads the results of one folder, or joins those of several."""

import functools
import json
import os
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstruct._core import InputError, names
from jaxstruct._families import FAMILIES
from jaxstruct._io.records import EARLIER_DEFAULTS
from jaxstruct._io.results import read_results, study_of
from jaxstruct._mdp.envs import catalog
from jaxstruct._runtime.family import Family

if TYPE_CHECKING:
    import xarray

SIZES = ("n_states", "n_actions")
_NOT_SETTINGS = ("command", "x64", "runs", "keep", "checkpoints", "env")


def load_results(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read what a command stored with `--out`, from the folder or its `results.nc`.

    Several are joined into one dataset of their measures. A setting in which they differ becomes an
    axis, combinations that none holds are NaN, and all are cut to the fewest runs.
    """
    if not more:
        return read_results(path)
    parts = {str(one): read_results(one) for one in (path, *more)}
    families = {family_of(data) if "run" in data.dims else None for data in parts.values()}
    if len(families) > 1 or (family := families.pop()) is None:
        raise InputError("only runs of one kind can be joined, such as those of regret and sweep")
    if len({data.sizes["time"] for data in parts.values()}) > 1:
        raise InputError("results with different numbers of checkpoints cannot be joined")
    runs = min(data.sizes["run"] for data in parts.values())
    if any(data.sizes["run"] > runs for data in parts.values()):
        warnings.warn(f"only the first {runs:,} runs, which all have, are used", stacklevel=2)
    joined = _joined(family, {name: data.isel(run=slice(runs)) for name, data in parts.items()})
    record = {
        "command": "sweep",
        family.subject: joined[family.subject].values.tolist(),
        "runs": runs,
    }
    return joined.assign_attrs(study=json.dumps(record))


def family_of(data: Any) -> Family:
    return next(family for family in FAMILIES if family.subject in data.dims)


def with_sizes(data: "xarray.Dataset") -> "xarray.Dataset":
    """Add the sizes of the built-in environments to results that were stored without them."""
    entries = study_of(data).get("env")
    if SIZES[0] in data.variables or entries is None:
        return data
    tables = [x if isinstance(x, dict) else {"name": x, "label": x} for x in np.atleast_1d(entries)]
    try:
        built = {
            x["label"]: names.call(catalog.environment(x["name"]), **{"horizon": 10**6} | x)
            for x in tables
        }
    except InputError:  # a file or the user's own function
        return data
    if "env" not in data.dims:
        return data.assign({name: getattr(built[tables[0]["label"]], name) for name in SIZES})
    return data.assign(
        {name: ("env", [getattr(built[x], name) for x in data["env"].values]) for name in SIZES}
    )


def _setting(family: Family, data: "xarray.Dataset", key: str) -> Any:
    """Return a fixed setting's value, or the default that a study's algorithms had for it."""
    if key in (record := study_of(data)):
        return (
            ", ".join(f"{x:g}" for x in record[key])
            if isinstance(record[key], list)
            else record[key]
        )
    listed = [x["name"] if isinstance(x, dict) else x for x in record[family.subject]]
    own = [names.parameters(family.algorithms[x]) for x in listed if x in family.algorithms]
    defaults = {EARLIER_DEFAULTS.get(key, x[key]) for x in own if key in x} or {
        family.defaults().get(key)
    }
    return "default" if len(defaults) > 1 or None in defaults else defaults.pop()


def _joined(family: Family, parts: dict[str, Any]) -> Any:
    keys = {key for data in parts.values() for key in study_of(data) if not key.endswith("sha256")}
    labels: dict[str, list[Any]] = {}
    for key in (
        *["env"] * family.takes_mdp,
        family.subject,
        *sorted(keys - {*_NOT_SETTINGS, family.subject}),
    ):
        own = {
            name: x[key].values.tolist() if key in x.dims else [_setting(family, x, key)]
            for name, x in parts.items()
        }
        if any(isinstance(x, str) for values in own.values() for x in values):
            own = {name: list(map(str, values)) for name, values in own.items()}
        distinct = list(dict.fromkeys(x for values in own.values() for x in values))
        if len(distinct) > 1 or key == "env" or any(key in x.dims for x in parts.values()):
            labels[key] = distinct
            parts = {
                name: _along(_measures(family, x), key, own[name]) for name, x in parts.items()
            }
    filled = {name: data.reindex(labels) for name, data in parts.items()}
    joined, main = (
        functools.reduce(lambda x, y: x.combine_first(y), filled.values()),
        family.reports.measures[0],
    )
    for name, data in filled.items():
        if (abs(data[main] - joined[main]) > 1e-4 * abs(joined[main]).max()).any():
            raise InputError(
                f"{name} and an earlier folder hold different runs under the same labels"
            )
    joined = joined.transpose(*labels, "run", ...).drop_attrs()
    steps = joined["steps"].stack(setting=list(labels)).dropna("setting").values
    if (steps == steps[:, :1]).all():
        return joined.drop_vars("steps").assign_coords(time=steps[:, 0].astype(int))
    return joined.set_coords("steps")


def _measures(family: Family, data: Any) -> Any:
    """Keep the variables that reports use, with the checkpoints as one of them."""
    data = with_sizes(data).reset_coords()
    if "steps" not in data:
        data = data.assign(steps=("time", data["time"].values)).drop_vars("time")
    axes = data[family.reports.measures[0]].isel(run=0, time=0, drop=True)
    kept = data[
        [x for x in (*family.reports.measures, *SIZES, "steps") if x in data.data_vars]
    ].astype(float)
    return kept.assign(
        {x: kept[x].broadcast_like(axes) for x in (*SIZES, "steps") if x in kept.data_vars}
    )


def _along(data: Any, key: str, labels: list[Any]) -> Any:
    return (
        data.assign_coords({key: labels}) if key in data.dims else data.expand_dims({key: labels})
    )
