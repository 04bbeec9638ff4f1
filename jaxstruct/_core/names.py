"""Looks up the names that users type, and the parameters that a function takes by name."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from typing import TypeVar

from jaxstruct._core.checks import InputError, expect_type

T = TypeVar("T")


def normalize(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def nearest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.strip().lower(), list(known), n=1)), None)


def unknown(kind: str, name: str, known: Iterable[str], more: str = "") -> InputError:
    """The error for a name that is not among `known`. It suggests the nearest one."""
    guess = f" (did you mean {close}?)" if (close := nearest(name, known)) else ""
    return InputError(f"unknown {kind} {name!r}{guess}; choose from {', '.join(known)}{more}")


def look_up(kind: str, name: object, known: Iterable[str]) -> str:
    """The name as `known` spells it."""
    name = expect_type(kind, name, str, f"one of {', '.join(known)}")
    if normalize(name) not in known:
        raise unknown(kind, name, known)
    return normalize(name)


def parameters(function: Callable[..., object]) -> dict[str, object]:
    """The arguments that can be given by name, with their defaults."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def call(function: Callable[..., T], /, **settings: object) -> T:
    """Call a function with those of the settings that it has a parameter for."""
    own = parameters(function)
    return function(**{name: value for name, value in settings.items() if name in own})
