"""A JAX engine for online learning that exploits hidden equivalence structure.

The public interface is the names in `__all__`. Modules whose names start with _ may change at any
time. Names are imported when first used, so that the command line starts before JAX does.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxstruct._api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name == "__all__" or not name.startswith("_"):
        if importlib.util.find_spec(f"jaxstruct.{name}"):
            return importlib.import_module(f"jaxstruct.{name}")
        api = importlib.import_module("jaxstruct._api")
        if name in (*api.__all__, "__all__"):
            home = importlib.import_module(f"jaxstruct.{api.ON_DEMAND.get(name, '_api')}")
            return globals().setdefault(name, getattr(home, name))
    raise AttributeError(f"module 'jaxstruct' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
