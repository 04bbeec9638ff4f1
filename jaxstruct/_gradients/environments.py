"""The float parameters of an environment: a function's keyword arguments, or a population's."""

import functools
import inspect
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from jaxstruct._core import InputError, PyTree, checks, names
from jaxstruct._gradients.parameters import SCALES, Parameter, parameters_of, with_values
from jaxstruct._mdp.model import MDP

PREFIX = "env."
OUTSIDE = -1  # the `leaf` of a parameter that is not the algorithm's
_PROBABILITIES = ("slip", "rates", "share")
_FIELDS = ("sigma", "rates", "share")  # of a population or a bandit


class Adjustable:
    """An environment as a user gave it, which can be built again with other values."""

    def __init__(self, env: object, scales: Mapping[str, str] | None = None) -> None:
        self._env = env
        self._function = env if callable(env) and not isinstance(env, PyTree) else None
        if not isinstance(scales, Mapping | None):
            raise InputError(f"scales must be a dictionary of names, not a {type(scales).__name__}")
        self._scales = {name.removeprefix(PREFIX): x for name, x in (scales or {}).items()}
        self._fields: dict[str, Parameter] = {}
        values: dict[str, object] = {}
        if self._function is not None:
            values = names.parameters(self._function) | getattr(env, "keywords", {})
        elif isinstance(env, PyTree) and not isinstance(env, MDP):
            self._fields = {x.name: x for x in parameters_of(env) if x.name in _FIELDS}
            values = {name: jax.tree.leaves(env)[x.leaf] for name, x in self._fields.items()}
        self.values = {name: x for name, x in values.items() if _is_float(x)}
        for name, scale in self._scales.items():
            if name not in self.values or scale not in SCALES:
                raise InputError(
                    f"scales must map parameters of env to one of {SCALES}, not {name} to {scale!r}"
                )

    def parameter(self, name: str) -> Parameter:
        own = name.removeprefix(PREFIX)
        usual = "probability" if own in _PROBABILITIES else "relative"
        return Parameter(name, OUTSIDE, self._scales.get(own, usual))

    def built(self, values: Mapping[str, Array] = {}) -> object:
        values = {name.removeprefix(PREFIX): x for name, x in values.items()}
        if self._function is None:
            fields = [self._fields[name] for name in values]
            return with_values(self._env, fields, values.values()) if values else self._env
        plain = {name: x if checks.is_traced(x) else float(x) for name, x in values.items()}
        function = functools.partial(self._function, **plain) if plain else self._function
        defaults = names.parameters(function)
        draws = "key" in defaults or any(x is inspect.Parameter.empty for x in defaults.values())
        return function if draws else function()


def _is_float(value: object) -> bool:
    return isinstance(value, float) or (
        isinstance(value, jax.Array | np.generic) and not value.ndim and value.dtype.kind == "f"
    )
