"""The numbers in algorithms, populations and users' functions, which are all traced."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxstruct._core import checks

Tree = TypeVar("Tree")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def in_default_precision(name: str, tree: Tree) -> Tree:
    """Convert the floats of a pytree, which may have been built under the other x64 setting."""

    def converted(path: jax.tree_util.KeyPath, leaf: object) -> object:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise checks.InputError(
                f"{name}{jax.tree_util.keystr(path)} is traced, so it must hold numbers, not a "
                f'{type(leaf).__name__}; use dataclasses.field(metadata={{"static": True}}) for '
                "such a field, or functools.partial for such an argument"
            )
        dtype = getattr(leaf, "dtype", type(leaf))
        return checks.floats(leaf) if jnp.issubdtype(dtype, jnp.floating) else leaf

    return jax.tree.map_with_path(converted, tree)


def traceable(name: str, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Return a function as a pytree. One that is a pytree already keeps its numbers traced."""
    if not callable(function):
        raise checks.InputError(f"{name} must be a function, not a {type(function).__name__}")
    if jax.tree_util.all_leaves([function]):
        return jax.tree_util.Partial(function)
    return in_default_precision(name, function)
