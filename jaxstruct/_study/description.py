"""Reads and checks the description of a study."""

import math
import os
import re
import sys
import tomllib
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from jaxstruct._core import InputError, checks, names
from jaxstruct._core.identity import identity
from jaxstruct._families import FAMILIES
from jaxstruct._io.files import read_text
from jaxstruct._io.imports import imported
from jaxstruct._io.records import RANKS, Record, is_axis, listed
from jaxstruct._runtime.family import Family, Settings
from jaxstruct._study.entries import (
    OF_ENVIRONMENTS,
    Entry,
    name_of,
    normalize_keys,
    read_entry,
    told_apart,
    with_named_functions,
)

Description = str | os.PathLike[str] | Mapping[str, object]

_MOST_CELLS = 100_000
_MOST_AXES = 24  # HDF5 allows 32, and a variable has some of its own
_NUMBER = int | Annotated[float, msgspec.Meta(ge=-sys.float_info.max)]  # not NaN
# A value must be of the same kind as its default: by the default's type, the schema and its name.
_SCHEMAS = {
    bool: (bool, "true or false"),
    str: (str, "text"),
    int: (_NUMBER, "a number"),
    float: (_NUMBER, "a number"),
    list: (_NUMBER | list[int | float | list[int | float]], "a list of numbers"),
}
_ANY = (_NUMBER | str | bool | list[_NUMBER | str | bool], "a number, text, true or false")


class Study(NamedTuple):
    family: Family
    entries: dict[str, list[Entry]]  # the environments and the algorithms
    lists: dict[str, list[object]]  # the other keys that were lists
    fixed: Settings  # the rest
    runs: int | list[int]  # one count, or several to summarise at
    folder: Path  # where its files are looked for
    measures: dict[str, Callable[..., object]]  # the functions that `record` names

    @property
    def most_runs(self) -> int:
        return int(np.max(self.runs))

    @property
    def default_environment(self) -> Entry | None:
        """The entry that stands in if the study names no environment."""
        return _default_environment(self.family)

    def environments(self) -> list[Entry]:
        """Return the environments that it names, or else the one that stands in for them."""
        default = [self.default_environment] if self.default_environment else []
        return self.entries.get(self.family.kinds[0], default) if self.family.environments else []

    def warn_of_unused(self, used: Collection[str]) -> None:
        """Warn of each key that was given a value of its own, and is not among those used."""
        usual = _usual_settings(self.family, self.entries)
        defaults = {key for key, x in self.fixed.items() if key in usual and x == usual[key]}
        labels = ", ".join(x.label for own in reversed(self.entries.values()) for x in own)
        for key in sorted({*self.lists, *self.fixed} - defaults - {*used}):
            warnings.warn(
                f"{key} (--{key.replace('_', '-')}) has no effect on {labels}", stacklevel=1
            )

    def record(self) -> Record:
        """Return all its settings, in a form independent of how they were typed."""
        entries = {kind: [x.record() for x in own] for kind, own in self.entries.items()}
        return {"command": "sweep", **entries, **self.lists, **self.fixed, "runs": self.runs}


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


def _checked(description: Mapping[str, object], folder: Path) -> Study:
    given = normalize_keys(description, [kind for family in FAMILIES for kind in family.kinds])
    given = {key: _plain(value) for key, value in given.items()}
    family = _family(given)
    kinds = family.kinds
    entries = {
        kind: [_entry(family, kind, x, folder) for x in _listed(kind, given[kind])]
        for kind in kinds
        if kind in given
    }
    own, defaults = _usual_settings(family, entries), family.defaults()
    for entry in (entry for each in entries.values() for entry in each):
        defaults |= entry.parameters() | own
    given = normalize_keys(given, defaults)
    for key in sorted(given.keys() - {*defaults, *kinds}):
        others = [x for x in FAMILIES if key in x.settings and x.takes_mdp == family.takes_mdp]
        hint = "".join(
            f"; for {x.name}, write {x.subject} in place of {family.subject}" for x in others
        )
        raise names.unknown("key", key, [*kinds, *sorted(defaults)], hint)
    if family.takes_mdp and "env" not in given:
        raise InputError('the study needs an env, as in env = "riverswim-6"')
    for kind in entries:
        entries[kind] = _distinct(
            kind, [_with_checked_options(kind, e, family) for e in entries[kind]]
        )
    environments = entries.get(kinds[0], []) if family.environments else []
    _refuse_unreachable(entries[family.subject], given.keys() - {*kinds, *own}, environments)

    named = _named_measures(given.pop("record", None))
    measures = {name: x if callable(x) else imported(_path(x), folder) for name, x in named.items()}
    algorithms = entries[family.subject]
    parameters = {key: x for entry in algorithms for key, x in entry.parameters().items()}
    given, functions = with_named_functions(given, parameters, folder)
    entries[family.subject] = [
        x._replace(functions={**functions, **x.functions}) for x in algorithms
    ]
    lists: dict[str, list[object]] = {}
    fixed: Settings = {"record": {name: _path(x) for name, x in named.items()}} if named else {}
    for key, value in sorted((own | given).items()):
        if key in kinds or (value is None and key in own):
            continue
        if is_axis(key, value):
            values = [_value(key, one, defaults[key], family) for one in _listed(key, value)]
            lists[key] = list({identity(x): x for x in values}.values())
        else:
            fixed[key] = _value(key, value, defaults[key], family)
    runs = np.sort(np.array(lists.pop("runs"))) if "runs" in lists else np.array(fixed.pop("runs"))
    sizes = [*map(len, entries.values()), *map(len, lists.values())]
    checks.within_limit("the number of settings", math.prod(sizes), _MOST_CELLS)
    checks.within_limit("the number of keys that are lists", len(lists), _MOST_AXES)
    return Study(family, entries, lists, fixed, runs.tolist(), folder, measures)


def _entry(family: Family, kind: str, given: object, folder: Path) -> Entry:
    known = family.algorithms if kind == family.subject else family.built_in_environments
    return read_entry(kind, given, known, folder)


def _default_environment(family: Family) -> Entry | None:
    if family.environments is None or (name := family.environments.default) is None:
        return None
    return Entry(name, name, {}, family.environments.built_in[name], "catalog", {})


def _usual_settings(family: Family, kinds: Collection[str]) -> Settings:
    """Return the settings' defaults. An environment that is named keeps the defaults it has."""
    usual = {name: setting.default for name, setting in family.settings.items()}
    if family.kinds[0] not in kinds and (default := _default_environment(family)):
        return usual | default.parameters()
    return usual


def checked_entry(family: Family, kind: str, given: object) -> Entry:
    """Read an entry as a study would, for a command that runs none."""
    return _with_checked_options(kind, _entry(family, kind, given, Path()), family)


def _named_measures(given: object) -> dict[str, object]:
    """Read `record`: a table by name, or one or more measures that are named for their functions.

    A list may hold both kinds.
    """
    named: dict[str, object] = {}
    for one in [] if given is None else listed(given):
        table = one if isinstance(one, Mapping) else {re.split("[.:]", _path(one))[-1]: one}
        for name, measure in table.items():
            if named.setdefault(str(name).strip(), measure) != measure:
                raise InputError(
                    f"two measures under record are called {name!r}; name each, as in "
                    '{ first = "module:function" }'
                )
    return dict(sorted(named.items()))


def _path(measure: object) -> str:
    if isinstance(measure, str):
        return measure.strip()
    if not callable(measure):
        raise InputError(f'record takes functions, like "module:function", not {measure!r}')
    return name_of(measure)


def _family(given: dict[str, object]) -> Family:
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


def _listed(key: str, value: object) -> list[object]:
    if isinstance(value, list) and not value:
        raise InputError(f"{key} is an empty list")
    return listed(value)


def _value(key: str, value: object, default: object, family: Family) -> object:
    """Check the type of a value. The function that it is passed to checks its range."""
    if key in family.settings and (choices := family.settings[key].choices):
        return sorted(
            {names.look_up(f"word for {key}", str(x), choices) for x in _listed(key, value)}
        )
    if default is None and key not in family.settings and value in (None, "none"):
        return None
    is_vector = key in (*RANKS, "checkpoints") and isinstance(value, list)
    kind = (family.settings[key].kind if key in family.settings else None) or type(default)
    schema, wording = _SCHEMAS.get(list if is_vector else kind, _ANY)
    try:
        msgspec.convert(value, schema)
    except msgspec.ValidationError:
        raise InputError(f"{key} must be {wording}, not {value!r}") from None
    limits = family.settings[key].limits if key in family.settings else None
    return checks.whole_number(key, value, *limits) if limits else value


def _with_checked_options(kind: str, entry: Entry, family: Family) -> Entry:
    own = entry.parameters() | dict.fromkeys(OF_ENVIRONMENTS.get(kind, ()), 0)
    for key in entry.options.keys() - own.keys():
        raise names.unknown(f"option of {entry.name}", key, ["label", *own])
    options = {key: _value(key, x, own[key], family) for key, x in entry.options.items()}
    return entry._replace(options=options)


def _plain(value: object) -> object:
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
    for entry in told_apart(entries):
        first = by_label.setdefault(entry.label, entry)
        is_same = (first.record(), first.functions) == (entry.record(), entry.functions)
        if first is not entry and not (is_same and entry.origin == "catalog"):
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
