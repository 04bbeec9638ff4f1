"""Reads and checks the description of a study."""

import math
import os
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from jaxstruct._core import InputError, checks, names
from jaxstruct._families import FAMILIES
from jaxstruct._io.files import read_text
from jaxstruct._runtime.family import Family
from jaxstruct._study.entries import Entry, normalize_keys, read_entry

Description = str | os.PathLike[str] | Mapping[str, Any]

_MOST_CELLS = 100_000
_VECTORS = ("means", "rates", "reward_range", "checkpoints")  # one value of these is itself a list
_NUMBER: Any = int | Annotated[float, msgspec.Meta(ge=-sys.float_info.max)]  # not NaN
# A value must be of the same kind as its default: by the default's type, the schema and its name.
_SCHEMAS = {
    bool: (bool, "true or false"),
    str: (str, "text"),
    int: (_NUMBER, "a number"),
    float: (_NUMBER, "a number"),
    list: (list[int | float], "a list of numbers"),
}
_ANY_SCALAR = (_NUMBER | str | bool, "a number, text, true or false")


class Study(NamedTuple):
    family: Family
    axes: dict[str, list[Any]]  # the environments, the algorithms, then each key that was a list
    fixed: dict[str, Any]  # the other settings
    runs: int | list[int]  # one count, or several to summarise at
    folder: Path  # where its files are looked for

    def record(self) -> dict[str, Any]:
        """Return all that determines the results, in a form independent of how it was typed."""
        axes = {
            key: [value.record() if isinstance(value, Entry) else value for value in values]
            for key, values in self.axes.items()
        }
        entries, defaults = self.axes[self.family.subject], self.family.defaults()
        revised = {
            name: defaults[name]
            for name in ["printed_interval"]
            if any(name in entry.parameters().keys() - entry.options.keys() for entry in entries)
        }
        return {"command": "sweep", **revised, **axes, **self.fixed, "runs": self.runs}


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
    given = {key: _plain(value) for key, value in normalize_keys(description).items()}
    family = _family(given)
    kinds = ["env", family.subject] if family.takes_mdp else [family.subject]
    own = {name: setting.default for name, setting in family.settings.items()}
    axes: dict[str, list[Any]] = {
        kind: [read_entry(kind, x, family.algorithms, folder) for x in _listed(kind, given[kind])]
        for kind in kinds
        if kind in given
    }
    defaults = family.defaults()
    for entry in (entry for entries in axes.values() for entry in entries):
        defaults |= entry.parameters() | own
    for key in sorted(given.keys() - {*defaults, *kinds}):
        others = [x for x in FAMILIES if key in x.settings and x.takes_mdp == family.takes_mdp]
        hint = "".join(
            f"; for {x.name}, write {x.subject} in place of {family.subject}" for x in others
        )
        raise names.unknown("key", key, [*kinds, *sorted(defaults)], hint)
    if kinds[0] not in given:
        raise InputError('the study needs an env, as in env = "riverswim-6"')
    for kind in kinds:
        axes[kind] = _distinct(kind, [_with_checked_options(kind, e, family) for e in axes[kind]])
    _refuse_unreachable(axes[family.subject], given.keys() - {*kinds, *own}, axes.get("env", []))

    fixed = {}
    for key, value in sorted((own | given).items()):
        if key in kinds or (value is None and key in own):  # stored studies lack later settings
            continue
        if is_axis(key, value):
            values = [_value(key, one, defaults[key], family) for one in _listed(key, value)]
            distinct = {
                x if isinstance(x, str) else repr(np.float64(x).tolist()): x for x in values
            }
            axes[key] = list(distinct.values())
        else:
            fixed[key] = _value(key, value, defaults[key], family)
    runs = sorted(axes.pop("runs")) if "runs" in axes else fixed.pop("runs")
    checks.within_limit("the number of settings", math.prod(map(len, axes.values())), _MOST_CELLS)
    return Study(family, axes, fixed, runs, folder)


def _family(given: dict[str, Any]) -> Family:
    by_subject = {family.subject: family for family in FAMILIES}
    named = [family for subject, family in by_subject.items() if subject in given]
    if len(named) == 1:
        return named[0]
    for key in [] if named else given:
        if (close := names.nearest(key, by_subject)) is not None:
            raise InputError(f"unknown key {key!r} (did you mean {close}?)")
    choices = ", ".join(f"{family.subject} (for {family.name})" for family in FAMILIES)
    raise InputError(
        f"a study needs exactly one of the keys {choices}, at the top of the file and not under a "
        "[heading]"
    )


def is_axis(key: str, value: Any) -> bool:
    if not isinstance(value, list) or key in ("checkpoints", "keep"):
        return False
    return key not in _VECTORS or any(isinstance(one, list) for one in value)


def _listed(key: str, value: Any) -> list[Any]:
    if isinstance(value, list) and not value:
        raise InputError(f"{key} is an empty list")
    return value if isinstance(value, list) else [value]


def _value(key: str, value: Any, default: Any, family: Family) -> Any:
    """Check the type of a value. The function that it is passed to checks its range."""
    if key in family.settings and (choices := family.settings[key].choices):
        return sorted(
            {names.look_up(f"word for {key}", str(x), choices) for x in _listed(key, value)}
        )
    is_vector = key in _VECTORS and isinstance(value, list)
    kind = (family.settings[key].kind if key in family.settings else None) or type(default)
    schema, wording = _SCHEMAS.get(list if is_vector else kind, _ANY_SCALAR)
    try:
        msgspec.convert(value, schema)
    except msgspec.ValidationError:
        raise InputError(f"{key} must be {wording}, not {value!r}") from None
    limits = family.settings[key].limits if key in family.settings else None
    return checks.whole_number(key, value, *limits) if limits else value


def _with_checked_options(kind: str, entry: Entry, family: Family) -> Entry:
    own = entry.parameters() | ({"horizon": 0, "episode_length": 0} if kind == "env" else {})
    for key in entry.options.keys() - own.keys():
        raise names.unknown(f"option of {entry.name}", key, ["label", *own])
    options = {key: _value(key, x, own[key], family) for key, x in entry.options.items()}
    return entry._replace(options=options)


def _plain(value: Any) -> Any:
    """Convert Python's sequences and arrays to the lists and numbers that TOML would give."""
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(one) for one in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _distinct(kind: str, entries: list[Entry]) -> list[Entry]:
    by_label: dict[str, Entry] = {}
    for entry in entries:
        first = by_label.setdefault(entry.label, entry)
        if first is not entry and (first.record() != entry.record() or entry.origin != "catalog"):
            raise InputError(
                f"two entries under {kind} are called {entry.label!r}; give each a table with a "
                "name and its own label"
            )
    return list(by_label.values())


def _refuse_unreachable(algorithms: list[Entry], keys: set[str], envs: list[Entry]) -> None:
    """Refuse parameters for an algorithm that is already built, since it would ignore them."""
    keys = keys - {key for entry in envs for key in entry.parameters()}
    for entry in algorithms:
        if entry.origin == "object" and keys:
            raise InputError(
                f"{min(keys)} cannot reach a finished {entry.name}; pass the class or function "
                "that makes it, as in js.ucrl2_l without parentheses"
            )
