"""Imports the functions and classes that a study names as `module:name`."""

import ast
import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxstruct._core import InputError

_IMPORTED: dict[
    int, tuple[object, str]
] = {}  # each function, and its module's code when first named


@contextlib.contextmanager
def _on_import_path(folder: Path) -> Iterator[None]:
    before = list(sys.path)
    sys.path[:0] = [str(folder.absolute()), str(Path.cwd())]
    try:
        yield
    finally:
        sys.path[:] = before


def imported(path: str, folder: Path) -> Callable[..., object]:
    """Return what the path names. Refuse it if its file is no longer what Python imported."""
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
        return found
    code = ast.unparse(ast.parse(Path(file).read_bytes()))  # without comments or layout
    if _IMPORTED.setdefault(id(found), (found, code))[1] != code:
        raise InputError(f"{path} has changed since Python imported it; reload its module")
    return found
