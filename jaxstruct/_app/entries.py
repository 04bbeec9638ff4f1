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

import jax

from jaxstruct._app import catalog, store
from jaxstruct._app.text import printable
from jaxstruct._core.checks import InputError
from jaxstruct._core.pytree import PyTree


class Entry(NamedTuple):
    name: str
    label: str
    options: dict[str, Any]  # these replace the study's own settings
    function: Callable[..., Any]
    origin: str  # "catalog", "function" or "object"
    code: str = ""  # of a module named by import path, without comments or layout

    def parameters(self) -> dict[str, Any]:
        return catalog.parameters(self.function)

    def build(self, settings: dict[str, Any]) -> Any:
        for name, default in self.parameters().items():
            if default is inspect.Parameter.empty and name not in settings:
                raise InputError(f"{self.label} needs a value for {name}")
        try:
            return catalog.call(self.function, **settings)
        except InputError as error:
            raise InputError(f"{self.label}: {error}") from None

    def digest(self, built: list[Any]) -> str:
        """Tells what was built from anything else of the same name."""
        structures = re.sub(r" at 0x\w+", "", str([jax.tree.structure(one) for one in built]))
        return store.digest(built, (self.code + structures).encode())

    def record(self) -> Any:
        if self.label == self.name and not self.options:
            return self.name
        return {"name": self.name, "label": self.label, **self.options}


def tidy_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    tidied: dict[str, Any] = {}
    for key, value in table.items():
        name = str(key).strip().replace("-", "_")
        if name.lower() in map(str.lower, tidied):
            raise InputError(f"the key {name.lower()} is given twice")
        tidied[name.lower() if name.istitle() or name.isupper() else name] = value
    return tidied


def read_entry(kind: str, given: Any, known: Mapping[str, Any], folder: Path) -> Entry:
    """From a name, a Python object, or a table of `name`, `label` and options."""
    options = tidy_keys(given) if isinstance(given, Mapping) else {"name": given}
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
        name, origin = catalog.environment_name(what), "catalog"
        function = catalog.environment(name, folder)
    elif re.fullmatch(r"\w+([.:]\w+)+", what.strip()):
        name, origin = what.strip(), "function"
        function, code = _imported(name, folder)
    else:
        (name,), origin = catalog.known_names(kind, [what], known), "catalog"
        function = known[name]
    options = dict(sorted(options.items()))
    shown = ", ".join(f"{key}={value}" for key, value in options.items() if key != "horizon")
    label = str(label) if label is not None else f"{name} ({shown})" if shown else name
    return Entry(printable(name), printable(label), options, function, origin, code)


@contextlib.contextmanager
def _searching(folder: Path) -> Iterator[None]:
    before = list(sys.path)
    sys.path[:0] = [str(folder.absolute()), str(Path.cwd())]
    try:
        yield
    finally:
        sys.path[:] = before


def _imported(path: str, folder: Path) -> tuple[Callable[..., Any], str]:
    try:
        with _searching(folder):
            found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {path}: {error}") from None
    if not callable(found):
        raise InputError(f"{path} must be a class or a function, not a {type(found).__name__}")
    module = inspect.getmodule(getattr(found, "func", found))
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py") or getattr(module, "__name__", "").startswith("jaxstruct."):
        return found, ""
    return found, ast.unparse(ast.parse(Path(file).read_bytes()))
