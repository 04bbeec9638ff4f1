"""Decides whether stored runs belong to a study, from the records of their settings."""

from typing import Any

import numpy as np

from jaxstruct._core import InputError

TRACER = "traced by"  # among the programs' hashes, that of the libraries which traced them
EARLIER_DEFAULTS = {"printed_interval": True}  # in force wherever a record lacks the key
_CONTENTS = {"env": "MDP", "log": "log", "data": "data", "graph": "graph"}


class Changed(InputError):
    """What stored runs were made from is no longer the same."""


def difference(stored: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    """Name a setting in which two records differ. More runs are no difference."""
    stored = {"x64": wanted["x64"], **stored}  # early files lack it; their floats' type tells
    stored = {
        name: x for name, x in EARLIER_DEFAULTS.items() if wanted.get(name) is not None
    } | stored
    for name in sorted(wanted | stored, key=lambda name: name == "runs"):
        here, there = wanted.get(name), stored.get(name)
        grown = name == "runs" and here and there and np.max(here) >= np.max(there)
        if here != there and not grown and not name.endswith("sha256"):
            return f"{name} is {there!r} there and {here!r} here; change that back"
    return None


def compare(
    stored: dict[str, Any], wanted: dict[str, Any], programs: dict[str, str], own: dict[str, str]
) -> set[str]:
    """Raise for a difference. Return the user's algorithms that only a rerun can vouch for.

    `programs` and `own` hold the hashes of the programs that those algorithms traced to, then and
    now. They decide if the same libraries traced both.
    """
    if cause := difference(stored, wanted):
        raise Changed(cause)
    traced = own.keys() - {TRACER}
    comparable = traced if programs.get(TRACER) == own.get(TRACER) else set()
    old, new = _digests(stored), _digests(wanted)
    for name in comparable:
        old[name], new[name] = programs.get(name), own[name]
    for name in new | old:
        if old.get(name) != new.get(name):
            raise changed(name, is_code=name in traced)
    return set(traced - comparable)


def changed(name: str, is_code: bool) -> Changed:
    what = "its code, a value or a module that it uses" if is_code else "its file or its arrays"
    return Changed(f"the {name} has changed since they were stored ({what}); undo the change")


def _digests(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record's hashes, by a name for what each is of."""
    named = {
        f"{kind} {record.get(key, '')}".strip(): record.get(f"{key}_sha256")
        for key, kind in _CONTENTS.items()
        if f"{key}_sha256" in record
    }
    return named | record.get("sha256", {})
