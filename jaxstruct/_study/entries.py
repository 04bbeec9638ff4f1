"""The environments and algorithms that a study names, with their own options."""

import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxstruct._core import InputError, PyTree, names
from jaxstruct._io.environments import environment
from jaxstruct._io.files import printable
from jaxstruct._io.imports import imported
from jaxstruct._mdp.envs import catalog


class Entry(NamedTuple):
    """An environment or an algorithm of a study, with the function that builds it."""

    name: str
    label: str
    options: dict[str, Any]  # these replace the study's own settings
    function: Callable[..., Any]
    origin: str  # "catalog", "function" or "object"
    code: str = ""  # of a module named by import path, without comments or layout

    def parameters(self) -> dict[str, Any]:
        return names.parameters(self.function)

    def build(self, settings: dict[str, Any]) -> Any:
        for name, default in self.parameters().items():
            if default is inspect.Parameter.empty and name not in settings:
                raise InputError(f"{self.label} needs a value for {name}")
        try:
            return names.call(self.function, **settings)
        except InputError as error:
            raise InputError(f"{self.label}: {error}") from None

    def record(self) -> Any:
        if self.label == self.name and not self.options:
            return self.name
        return {"name": self.name, "label": self.label, **self.options}


def normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    normalized: dict[str, Any] = {}
    for key, value in table.items():
        name = str(key).strip().replace("-", "_")
        if name.lower() in map(str.lower, normalized):
            raise InputError(f"the key {name.lower()} is given twice")
        normalized[name.lower() if name.istitle() or name.isupper() else name] = value
    return normalized


def read_entry(kind: str, given: Any, known: Mapping[str, Any], folder: Path) -> Entry:
    """Read an entry from a name, a Python object, or a table of `name`, `label` and options."""
    options = normalize_keys(given) if isinstance(given, Mapping) else {"name": given}
    if "name" not in options:
        raise InputError(
            f'a table under {kind} needs a name, as in {{ name = "{next(iter(known))}" }}'
        )
    what, label, code = options.pop("name"), options.pop("label", None), ""
    function: Any
    if isinstance(what, PyTree):
        name, function, origin = type(what).__name__, lambda: what, "object"
    elif callable(what):
        inner = getattr(what, "func", what)
        name, function, origin = getattr(inner, "__name__", type(inner).__name__), what, "function"
        function = catalog.with_env_seed(what) if kind == "env" else what
    elif not isinstance(what, str):
        raise InputError(f"{kind} must be a name, not {what!r}")
    elif kind == "env":
        name, origin = catalog.spelling(what), "catalog"
        function = environment(name, folder)
    elif re.fullmatch(r"\w+([.:]\w+)+", what.strip()):
        name, origin = what.strip(), "function"
        function, code = imported(name, folder)
    else:
        name, origin = names.look_up(kind, what, known), "catalog"
        function = known[name]
    options = dict(sorted(options.items()))
    shown = ", ".join(f"{key}={value}" for key, value in options.items() if key != "horizon")
    label = str(label) if label is not None else f"{name} ({shown})" if shown else name
    return Entry(printable(name), printable(label), options, function, origin, code)
