"""Read and check the description of a study."""

import inspect
import math
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxstruct._app import catalog
from jaxstruct._app.entries import Entry, read_entry, tidy_keys
from jaxstruct._app.text import read_text
from jaxstruct._core import checks, limits
from jaxstruct._core.checks import InputError

Description = str | os.PathLike[str] | Mapping[str, Any]

_COMMON = {"seed": 0, "checkpoints": 100}
# The key that names a study's algorithms, their catalog, and the settings with their defaults.
FAMILIES: dict[str, tuple[Mapping[str, Any], dict[str, Any]]] = {
    "learner": (
        catalog.LEARNERS,
        {"horizon": 100_000, "runs": 100, "relabel": False, "misclustering": False},
    ),
    "variant": (
        catalog.VARIANTS,
        {"horizon": 2500, "runs": 20, "agents": 200, "means": [0.2, 0.4, 0.8], "sigma": 0.5}
        | {"degree": 10, "edges": ""},
    ),
    "policy": (
        catalog.POLICIES,
        {"horizon": 10_000, "runs": 100, "means": [], "rewards": "gaussian", "sigma": 1.0}
        | {"hard": 0, "best": 0},
    ),
}
_VECTORS = ("means", "reward_range", "checkpoints")  # one value of these is itself a list
_TAKEN = (  # by the results' own axes, variables and summary columns
    "run time steps class arm epsilon gain regret episodes error precision conv pulls "
    "mean se low high median difference"
)
_SIZES = {
    "horizon": (1, limits.HORIZON),
    "runs": (1, limits.RUNS),
    "seed": (0, 2**32 - 1),
    "agents": (1, limits.AGENTS),
}


class Study(NamedTuple):
    subject: str  # "learner", "variant" or "policy"
    axes: dict[str, list[Any]]  # the environments, the algorithms, then each key that was a list
    fixed: dict[str, Any]  # the other settings
    runs: int | list[int]  # one count, or several to summarise at
    folder: Path  # where its files are looked for

    def record(self) -> dict[str, Any]:
        """All that determines the results, in a form that does not depend on how it was typed."""
        axes = {
            key: [value.record() if isinstance(value, Entry) else value for value in values]
            for key, values in self.axes.items()
        }
        return {"command": "sweep", **axes, **self.fixed, "runs": self.runs}


def read_study(description: Description) -> Study:
    if isinstance(description, Mapping):
        return _checked(description, Path())
    file = Path(description).expanduser()
    text = read_text(file, 2**20)
    try:
        return _checked(tomllib.loads(text), file.parent)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}") from None
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _checked(description: Mapping[str, Any], folder: Path) -> Study:
    given = {key: _plain(value) for key, value in tidy_keys(description).items()}
    subject = _subject(given)
    known, defaults = FAMILIES[subject]
    kinds = ["env", subject] if subject == "learner" else [subject]
    expected = {
        name: default
        for function in known.values()
        for name, default in catalog.parameters(function).items()
    }
    axes: dict[str, list[Any]] = {}
    for kind in kinds:
        axes[kind] = [
            read_entry(kind, one, known, folder) for one in _listed(kind, given.get(kind, []))
        ]
        for entry in axes[kind]:
            expected |= entry.parameters()
    expected |= _COMMON | defaults
    for key in given:
        if key not in expected and key not in kinds:
            raise catalog.unknown("key", key, [*kinds, *sorted(expected)])
    for kind in kinds:
        if kind not in given:
            raise InputError(f'the study needs an {kind}, as in {kind} = "riverswim-6"')
        axes[kind] = _distinct(kind, [_with_checked_options(kind, e) for e in axes[kind]])
    _refuse_unreachable(
        axes[subject], given.keys() - {*kinds, *_COMMON, *defaults}, axes.get("env", [])
    )

    fixed = {}
    for key, value in sorted((_COMMON | defaults | given).items()):
        if key in kinds:
            continue
        several = isinstance(value, list) and (
            key not in _VECTORS
            or (key != "checkpoints" and any(isinstance(x, list) for x in value))
        )
        if several and key in _TAKEN.split():
            raise InputError(
                f"{key} cannot vary, as the results use that name; rename the parameter"
            )
        if several:
            values = [_value(key, one, expected[key]) for one in _listed(key, value, needed=True)]
            axes[key] = list({repr(_as_float(one)): one for one in values}.values())
        else:
            fixed[key] = _value(key, value, expected[key])
    runs = sorted(axes.pop("runs")) if "runs" in axes else fixed.pop("runs")
    checks.within_limit("the number of settings", math.prod(map(len, axes.values())), limits.CELLS)
    return Study(subject, axes, fixed, runs, folder)


def _subject(given: dict[str, Any]) -> str:
    named = [key for key in FAMILIES if key in given]
    if len(named) == 1:
        return named[0]
    for key in given if not named else ():
        if (close := catalog.nearest(key, FAMILIES)) is not None:
            raise InputError(f"unknown key {key!r} (did you mean {close}?)")
    raise InputError(
        "a study needs exactly one of the keys learner (for MDPs), variant (for ColME) and policy "
        "(for bandits), at the top of the file and not under a [heading]"
    )


def _plain(value: Any) -> Any:
    """Python's sequences and arrays, as the lists and numbers that TOML would give."""
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(one) for one in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(key: str, value: Any, needed: bool = False) -> list[Any]:
    if needed and value == []:
        raise InputError(f"{key} is an empty list")
    return value if isinstance(value, list) else [value]


def _as_float(value: Any) -> Any:
    return value if isinstance(value, str) else np.asarray(value, float).tolist()


def _value(key: str, value: Any, default: Any) -> Any:
    """Check that a value is of its default's kind. Its range is for whatever it is passed to."""
    if key in _VECTORS and isinstance(value, list):
        return [_value(f"each of {key}", one, 0) for one in value]
    kinds = {bool: "true or false", str: "text", int: "a number", float: "a number"}
    wanted = "a list of numbers" if isinstance(default, list) else kinds.get(type(default))
    found = kinds.get(type(value)) if value == value else None
    if found is None or found != (wanted or found):
        raise InputError(
            f"{key} must be {wanted or 'a number, text, true or false'}, not {value!r}"
        )
    return checks.whole_number(key, value, *_SIZES[key]) if key in _SIZES else value


def _with_checked_options(kind: str, entry: Entry) -> Entry:
    own = entry.parameters() | ({"horizon": 0} if kind == "env" else {})
    for key in entry.options.keys() - own.keys():
        raise catalog.unknown(f"option of {entry.name}", key, ["label", *own])
    blank = inspect.Parameter.empty
    options = {key: _value(key, x, own.get(key, blank)) for key, x in entry.options.items()}
    return entry._replace(options=options)


def _distinct(kind: str, entries: list[Entry]) -> list[Entry]:
    by_label: dict[str, Entry] = {}
    for entry in _listed(kind, entries, needed=True):
        first = by_label.setdefault(entry.label, entry)
        if first is not entry and (first.record() != entry.record() or entry.origin != "catalog"):
            raise InputError(
                f"two entries under {kind} are called {entry.label!r}; give each a table with a "
                "name and its own label"
            )
    return list(by_label.values())


def _refuse_unreachable(algorithms: list[Entry], keys: set[str], envs: list[Entry]) -> None:
    """A finished object would silently ignore the study's parameters."""
    keys = keys - {key for entry in envs for key in entry.parameters()}
    for entry in algorithms:
        if entry.origin == "object" and keys:
            raise InputError(
                f"{min(keys)} cannot reach a finished {entry.name}; pass the class or function "
                "that makes it, as in js.ucrl2_l without parentheses"
            )
