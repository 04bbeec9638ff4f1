"""A JAX engine for online learning that exploits hidden equivalence structure.

The public interface is the names in `__all__`. Modules whose names start with _ may change at any
time. Each name is imported when first used, so that the command line starts before JAX does, and a
program loads only the parts that it calls.
"""

import ast
import functools
import importlib.resources
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxstruct._api import *  # noqa: F403


@functools.cache
def _homes() -> dict[str, str | None]:
    """Return the module of each public name, from the imports of `_api`, without running them."""
    source = importlib.resources.files(__name__).joinpath("_api.py").read_text("utf-8")
    imports = (line for line in ast.parse(source).body if isinstance(line, ast.ImportFrom))
    return {alias.name: line.module for line in imports for alias in line.names}


def __getattr__(name: str) -> object:
    if not name.startswith("_") and importlib.util.find_spec(f"jaxstruct.{name}"):
        return importlib.import_module(f"jaxstruct.{name}")
    if home := "jaxstruct._api" if name == "__all__" else _homes().get(name):
        return globals().setdefault(name, getattr(importlib.import_module(home), name))
    raise AttributeError(f"module 'jaxstruct' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_homes()})
