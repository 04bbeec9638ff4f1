"""Input checks, pytrees, random bits and numerics. Nothing here belongs to one algorithm."""

from jaxstruct._core.checks import InputError, floats
from jaxstruct._core.compensated import Compensated
from jaxstruct._core.fusion import materialize
from jaxstruct._core.pytree import PyTree, static

__all__ = ["Compensated", "InputError", "PyTree", "floats", "materialize", "static"]
