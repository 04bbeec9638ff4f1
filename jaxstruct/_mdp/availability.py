"""Unavailable actions, which an MDP marks with a reward of −∞."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstruct._core import checks
from jaxstruct._core.checks import InputError, is_traced


def checked_mask(available: Any, shape: Any) -> Any:
    """Return the [S, A] mask as booleans, all true by default. It is NumPy's unless traced."""
    if available is None:
        return np.ones(shape, bool)
    mask = checks.numbers("available", available)
    checks.expect_shape("available", mask, shape, "[S, A]")
    if not is_traced(mask):
        if (bad := (mask != 0) & (mask != 1)).any():
            raise InputError(f"available must hold True and False, not {mask[bad][0]}")
        _refuse_dead_ends(mask != 0)
    return mask != 0


def _refuse_dead_ends(available: np.ndarray) -> None:
    if not (alive := available.any(-1)).all():
        raise InputError(
            f"state {alive.argmin()} has no available action; give a terminal state one action "
            "that stays there"
        )


def available_pairs(available: Any, probabilities: Any, rewards: Any) -> Any:
    """Return the mask, less the pairs whose [S, A] or [S, A, W] rewards are −∞."""
    xp: Any = jnp if is_traced(available, probabilities, rewards) else np
    forbidden = rewards == -np.inf
    if rewards.ndim == 3:  # impossible outcomes count only if the pair has no other
        possible = probabilities > 0
        forbidden = xp.where(possible.any(-1), (forbidden & possible).any(-1), forbidden.any(-1))
    available = checked_mask(available, probabilities.shape[:2]) & ~forbidden
    if not is_traced(available):
        _refuse_dead_ends(available)
    return available


def replace_rows(available: Any, table: Any, rows: Any) -> Any:
    """Replace the unavailable pairs' rows of an [S, A, W] table, which may hold anything."""
    if not is_traced(available) and available.all():
        return table
    xp: Any = jnp if is_traced(available, table) else np
    return xp.where(available[..., None], table, rows)
