"""The environments and algorithms that a study names, with their own options."""

import ast
import contextlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxstruct._core import InputError, PyTree, names
from jaxstruct._io.environments import environment
from jaxstruct._io.files import printable
from jaxstruct._mdp.envs import catalog

_IMPORTED: dict[int, tuple[Any, str]] = {}  # each function, and its module's code when first named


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
    elif not isinstance(what, str):
        raise InputError(f"{kind} must be a name, not {what!r}")
    elif kind == "env":
        name, origin = catalog.spelling(what), "catalog"
        function = environment(name, folder)
    elif re.fullmatch(r"\w+([.:]\w+)+", what.strip()):
        name, origin = what.strip(), "function"
        function, code = _import(name, folder)
    else:
        name, origin = names.look_up(kind, what, known), "catalog"
        function = known[name]
    options = dict(sorted(options.items()))
    shown = ", ".join(f"{key}={value}" for key, value in options.items() if key != "horizon")
    label = str(label) if label is not None else f"{name} ({shown})" if shown else name
    return Entry(printable(name), printable(label), options, function, origin, code)


@contextlib.contextmanager
def _on_import_path(folder: Path) -> Iterator[None]:
    before = list(sys.path)
    sys.path[:0] = [str(folder.absolute()), str(Path.cwd())]
    try:
        yield
    finally:
        sys.path[:] = before


def _import(path: str, folder: Path) -> tuple[Callable[..., Any], str]:
    try:
        with _on_import_path(folder):
            found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {path}: {error}") from None
    if not callable(found):
        raise InputError(f"{path} must be a class or a function, not a {type(found).__name__}")
    module = inspect.getmodule(getattr(found, "func", found))
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py") or getattr(module, "__name__", "").startswith("jaxstruct."):
        return found, ""
    code = ast.unparse(ast.parse(Path(file).read_bytes()))
    if _IMPORTED.setdefault(id(found), (found, code))[1] != code:
        raise InputError(f"{path} has changed since Python imported it; reload its module")
    return found, code
