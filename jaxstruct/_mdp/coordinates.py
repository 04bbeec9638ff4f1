"""The coordinates of states, by which learners can compare the moves of different pairs."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core import checks
from jaxstruct._core.checks import InputError
from jaxstruct._mdp import limits

_LARGEST = 2**30 - 1  # so that differences fit in 32 bits


def checked_coordinates(coordinates: object, n_states: int) -> Array:
    """Return [S, d] distinct integer coordinates. For None, each state's number serves."""
    given = checks.numbers(
        "coordinates", np.arange(n_states) if coordinates is None else coordinates
    )
    shape = (n_states,) if given.ndim < 2 else (n_states, given.shape[1])
    if given.shape != shape or not given.size:
        raise InputError(
            f"coordinates must have shape [S] or [S, d] at S = {n_states}, not {list(given.shape)}"
        )
    table = given.reshape(n_states, -1)
    checks.within_limit("the number of a state's coordinates", table.shape[1], limits.DIMENSIONS)
    if not checks.is_traced(table):
        _refuse_bad_values(np.asarray(table, float))
    if isinstance(coordinates, Array) and coordinates.ndim == 2 and coordinates.dtype == jnp.int32:
        return coordinates  # under `jit`, a copy would be traced
    return checks.on_device(table, jnp.int32)


def _refuse_bad_values(table: np.ndarray) -> None:
    if (bad := ~((abs(table) <= _LARGEST) & (table == np.floor(table)))).any():
        raise InputError(
            f"coordinates must be whole numbers within ±{_LARGEST:,}, but state "
            f"{checks.first(bad)[0]} has {table[bad][0]:.10g}"
        )
    order = np.lexsort(table.T)
    if (repeats := (np.diff(table[order], axis=0) == 0).all(1)).any():
        one, other = order[repeats.argmax() :][:2]
        raise InputError(
            f"states {one} and {other} have the same coordinates, {table[one].astype(int).tolist()}"
        )
