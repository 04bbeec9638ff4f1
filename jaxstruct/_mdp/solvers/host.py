"""Calls the exact solvers, which use NumPy and SciPy, on MDPs that may be traced."""

from collections.abc import Hashable

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core.checks import whole_number
from jaxstruct._core.host import Shapes, call_on_host
from jaxstruct._mdp.model import MDP, is_valid

MAX_SWEEPS = 10**7


def sweep_cap(max_sweeps: int | None) -> int:
    return whole_number(
        "max_sweeps", MAX_SWEEPS if max_sweeps is None else max_sweeps, 1, 2**31 - 1
    )


def solved(
    objective: str,
    shapes: Shapes,
    mdp: MDP,
    *more: ArrayLike,
    usable: ArrayLike = True,
    **static: Hashable,
) -> dict[str, Array]:
    """Apply a function of `exact.objectives` to an MDP with no offset, and to `more` arrays.

    Where the MDP is invalid or the other arguments are not `usable`, floats are NaN and all else is
    0. A result named "x_error" is what rounding took from the float "x".
    """
    arrays = is_valid(mdp), usable, mdp.successors, mdp.probabilities, mdp.rewards, mdp.start
    return call_on_host(
        _solve, shapes, *arrays, *more, objective=objective, wanted=shapes, **static
    )


def _solve(
    valid: np.ndarray,
    usable: np.ndarray,
    *arrays: np.ndarray,
    objective: str,
    wanted: Shapes,
    **static: Hashable,
) -> dict[str, np.ndarray]:
    from jaxstruct._mdp.solvers.exact import objectives  # SciPy is slow to import

    valid = valid & usable
    results: dict[str, np.ndarray] = {
        name: np.full((*valid.shape, *shape), np.nan if kind is float else 0, kind)
        for name, shape, kind in wanted
    }
    if valid.any():
        successors, probabilities, rewards, start, *more = (array[valid] for array in arrays)
        tables = objectives.Tables.of(successors, probabilities, rewards, start)
        found = getattr(objectives, objective)(tables, *more, **static)
        with np.errstate(over="ignore", invalid="ignore"):
            for name, shape, _ in wanted:
                exact = found[name.removesuffix("_error")]
                if name.endswith("_error"):
                    exact = exact - exact.astype(rewards.dtype)
                results[name][valid] = exact.reshape(-1, *shape)
    return results
