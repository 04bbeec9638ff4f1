"""Calls the exact solvers, which use NumPy and SciPy, from JAX code that may be traced."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core.checks import is_traced, whole_number
from jaxstruct._mdp.model import MDP, is_valid

MAX_SWEEPS = 10**7

Shapes = tuple[tuple[str, tuple[int, ...], type], ...]  # each result's name, shape and kind


def sweep_cap(max_sweeps: int | None) -> int:
    return whole_number(
        "max_sweeps", MAX_SWEEPS if max_sweeps is None else max_sweeps, 1, 2**31 - 1
    )


def on_host(
    objective: str,
    shapes: Shapes,
    mdp: MDP,
    cap: int,
    *more: Any,
    usable: Any = True,
    **static: Any,
) -> dict[str, Array]:
    """Apply a function of `exact.objectives` to an MDP with no offset, and to `more` arrays.

    Under `vmap`, one call solves all the MDPs. Where the MDP is invalid or the other arguments are
    not `usable`, floats are NaN and all else is 0. A result named "x_error" is what rounding took
    from the float "x".
    """
    call = objective, shapes, cap, tuple(static.items())
    arrays = mdp.successors, mdp.probabilities, mdp.rewards, mdp.start, *more
    if is_traced(mdp, more, usable):
        return _traced(call, is_valid(mdp) & usable, *arrays)
    with jax.ensure_compile_time_eval():  # an MDP that a jitted function closes over is solved once
        return jax.device_put(_solve(call, _dtypes(shapes), is_valid(mdp) & usable, *arrays))


def _dtypes(shapes: Shapes) -> dict[str, Any]:
    return {name: np.int32 if kind is int else jnp.result_type(kind) for name, _, kind in shapes}


@functools.partial(jax.jit, static_argnums=0)
def _traced(call: tuple, *arrays: Array) -> dict[str, Array]:
    dtypes = _dtypes(call[1])
    results = {name: jax.ShapeDtypeStruct(shape, dtypes[name]) for name, shape, _ in call[1]}
    solve = functools.partial(_solve, call, dtypes)
    return jax.pure_callback(solve, results, *arrays, vmap_method="broadcast_all")


def _solve(call: tuple, dtypes: dict[str, Any], valid: Any, *arrays: Any) -> dict[str, np.ndarray]:
    from jaxstruct._mdp.solvers.exact import objectives  # SciPy is slow to import

    (objective, shapes, cap, static), valid = call, np.asarray(valid)
    results = {
        name: np.full((*valid.shape, *shape), np.nan if kind is float else 0, dtypes[name])
        for name, shape, kind in shapes
    }
    if valid.any():
        own = [np.asarray(array)[valid] for array in arrays]
        tables = objectives.Tables.of(*own[:4])
        found = getattr(objectives, objective)(tables, cap, *own[4:], **dict(static))
        with np.errstate(over="ignore", invalid="ignore"):
            for name, shape, _ in shapes:
                exact = found[name.removesuffix("_error")]
                if name.endswith("_error"):
                    exact = exact - exact.astype(dtypes[name])
                results[name][valid] = exact.reshape(-1, *shape)
    return results
