"""Finds which cells of a study are in the stored results of another form of it."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstruct._io import records
from jaxstruct._io.folders import Overlap
from jaxstruct._study.description import is_axis
from jaxstruct._study.entries import Entry
from jaxstruct._study.expansion import Expansion

_LENGTH = ("horizon", "checkpoints")
_NOT_OF_A_CELL = ("runs", "keep", "encoding", *_LENGTH)


class _Point(NamedTuple):
    """A cell as a record describes it, in a form independent of how that was typed."""

    setting: str  # all that determines its runs, but for their length
    length: str
    horizon: int
    labels: dict[str, str]  # under which its inputs are hashed


class Growth:
    """Matches cells by their settings, and then checks that their files and code are the same.

    `inputs` holds a hash of each cell's settings with each of its contents, for later forms.
    """

    def __init__(self, expansion: Expansion, record: dict[str, Any]) -> None:
        self._expansion, self._family = expansion, expansion.study.family
        self._record = json.loads(json.dumps(record))
        self._kinds = ["env"] * self._family.takes_mdp + [self._family.subject]
        self._entries = {
            (kind, x.name, None if x.origin == "catalog" else x.label): x
            for kind in self._kinds
            for x in expansion.study.axes[kind]
        }
        firsts = {id(cell): number for number, cell in reversed(list(enumerate(expansion.cells)))}
        points = list(self._points(self._record))
        self._own: dict[int, Any] = {number: points[number] for number in sorted(firsts.values())}
        self.inputs = sorted({x for number in self._own for x in self._tokens(number).values()})

    def _axes(self, record: dict[str, Any]) -> dict[str, list[Any]]:
        others = sorted(record.keys() - {*self._kinds, "runs"})
        return {key: record[key] for key in (*self._kinds, *others) if is_axis(key, record[key])}

    def _points(self, record: dict[str, Any]) -> Iterator[_Point | None]:
        """Describe each cell in order. One of an entry that this study lacks is None."""
        axes = self._axes(record)
        fixed = {x: records.EARLIER_DEFAULTS[x] for x in records.EARLIER_DEFAULTS} | record
        points = [
            fixed | dict(zip(axes, x, strict=True)) for x in itertools.product(*axes.values())
        ]
        points = [point | _table(point.get("env", ""))[2] for point in points]
        shortest = min(point["horizon"] for point in points)
        for point in points:
            yield self._point(point, shortest)

    def _point(self, point: dict[str, Any], shortest: int) -> _Point | None:
        parts, labels, own = [], {}, {}
        for kind in self._kinds:
            if kind == "env" and "env_sha256" in point:  # a command's record has only this
                parts.append(point["env_sha256"])
                continue
            name, label, options = _table(point[kind])
            entry: Entry | None = self._entries.get((kind, name, label)) or self._entries.get(
                (kind, name, None)
            )
            if entry is None:
                return None
            own = entry.parameters()
            parts += [
                name,
                None if entry.origin == "catalog" else label,
                _changed(own, point | options),
            ]
            labels["env" if kind == "env" else "source"] = f"{kind} {label}"
            if "graph_sha256" not in point:
                labels["edges"] = f"edges {(point | options).get('edges')}"
        settings = self._family.settings.items()
        usual = {
            key: x.default for key, x in settings if x.needs in (None, *own) and x.needs != key
        }
        parts += [_changed(usual, point), point.get("graph_sha256") if "edges" in own else None]
        count = point.get("checkpoints", self._family.settings["checkpoints"].default)
        length = point["horizon"], count if isinstance(count, list) else min(count, shortest)
        return _Point(json.dumps(parts), json.dumps(_numbers(length)), point["horizon"], labels)

    def _tokens(self, number: int) -> dict[str, str]:
        point, contents = (
            self._own[number],
            self._expansion.contents[id(self._expansion.cells[number])],
        )
        return {kind: _hashed(point.setting, point.length, kind, x) for kind, x in contents.items()}

    def state_name(self, number: int) -> str:
        """Return a name for the states of a cell's runs, which is the same at any horizon."""
        contents = self._expansion.contents[id(self._expansion.cells[number])]
        return _hashed(self._own[number].setting, contents, jax.enable_x64.value)

    def overlap(self, attrs: dict[str, Any]) -> Overlap | None:
        """Return what a stored study shares with this one, if only a setting at a shorter horizon.

        It raises if an entry that they share has changed.
        """
        record, x64 = json.loads(attrs["study"]), jax.enable_x64.value
        is_alike = (
            record.get("command") == self._record["command"] and record.get("x64", x64) == x64
        )
        if not (is_alike and self._family.subject in record):
            return None
        by_setting: dict[str, list[int]] = {}
        for number, point in self._own.items():
            by_setting.setdefault(point.setting, []).append(number)
        kept, wanted = (set(x.get("keep", ())) for x in (record, self._record))
        found = Overlap({}, {key: len(x) for key, x in self._axes(record).items()}, {}, False)
        points, is_related, stored = list(self._points(record)), False, _Stored.of(attrs)
        for there, point in enumerate(points):
            if point is None:
                continue
            for here in by_setting.get(point.setting, ()):
                own = self._own[here]
                is_related |= own.horizon >= point.horizon
                if (
                    own.length == point.length
                    and wanted <= kept
                    and self._vouch(here, point, stored, found)
                ):
                    found.cells.setdefault(there, []).append(here)
        has_all_runs = np.max(self._record["runs"]) >= np.max(record["runs"])
        is_covered = len(found.cells) == len(points) and kept == wanted and has_all_runs
        return found._replace(is_covered=is_covered) if is_related else None

    def _vouch(self, number: int, there: _Point, stored: "_Stored", found: Overlap) -> bool:
        """Return whether a stored cell was made from the same contents, or note it for a rerun."""
        tokens, labels = self._tokens(number), self._own[number].labels
        is_traced_alike = stored.tracer == self._expansion.programs.get(records.TRACER)
        for kind in tokens.keys() & labels.keys():
            name, is_code = labels[kind], kind == "source"
            if stored.inputs is None:  # these files have only a hash of each entry as a whole
                is_same = stored.digests.get(there.labels[kind]) == self._expansion.digests[name]
                is_proved = is_same and not is_code
            else:
                is_proved = not is_code or is_traced_alike
                if tokens["program" if is_code and is_proved else kind] not in stored.inputs:
                    if name == there.labels[kind]:
                        raise records.changed(name, is_code)
                    return False
            if not is_proved:
                found.unproved.setdefault(name, []).append(number)
        return True


class _Stored(NamedTuple):
    inputs: set[str] | None
    digests: dict[str, str]
    tracer: str | None

    @staticmethod
    def of(attrs: dict[str, Any]) -> "_Stored":
        inputs = set(json.loads(attrs["inputs"])) if "inputs" in attrs else None
        tracer = json.loads(attrs.get("programs", "{}")).get(records.TRACER)
        return _Stored(inputs, json.loads(attrs["study"]).get("sha256", {}), tracer)


def _table(entry: Any) -> tuple[str, str, dict[str, Any]]:
    """Return the name, the label and the options of an entry of a record."""
    options = dict(entry) if isinstance(entry, dict) else {"name": entry, "label": entry}
    return options.pop("name"), options.pop("label"), options


def _changed(defaults: dict[str, Any], given: dict[str, Any]) -> list[Any]:
    """List the given values that are not the defaults."""
    values = {
        key: _numbers(given[key]) for key in defaults.keys() & given.keys() - {*_NOT_OF_A_CELL}
    }
    return sorted((key, x) for key, x in values.items() if not np.array_equal(x, defaults[key]))


def _numbers(value: Any) -> Any:
    """Write every number as a float, so that 4 and 4.0 are one."""
    if isinstance(value, list | tuple):
        return list(map(_numbers, value))
    return float(value) if type(value) is int else value


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]
