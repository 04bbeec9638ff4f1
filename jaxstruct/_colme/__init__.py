"""Collaborative mean estimation."""

import importlib
import sys
from types import ModuleType

# A pickle names the module of each class and function in it. These modules held some before 0.3.0.
_MOVED = {
    "dense": "algorithms.colme",
    "shrinkage": "simulation.pickles",
    **{
        name: f"algorithms.{name}"
        for name in ("on_graph", "regression", "strategies", "weightings")
    },
    **{name: f"simulation.{name}" for name in ("populations", "recorded", "results", "state")},
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        module = importlib.import_module(f"{__name__}.{_MOVED[self.__name__.rpartition('.')[2]]}")
        return getattr(module, "ColME" if name == "Dense" else name)


sys.modules.update({f"{__name__}.{name}": _Moved(f"{__name__}.{name}") for name in _MOVED})
