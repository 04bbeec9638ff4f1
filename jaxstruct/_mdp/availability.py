"""Unavailable actions, which an MDP marks with a reward of −∞."""

import numpy as np
from jax.typing import ArrayLike

from jaxstruct._core import checks
from jaxstruct._core.checks import InputError, Numbers, array_module, is_traced


def checked_mask(available: object, shape: tuple[int | None, ...]) -> Numbers:
    """Return the [S, A] mask as booleans, all true by default. It is NumPy's unless traced."""
    if available is None:
        return np.ones(np.array(shape), bool)
    mask = checks.numbers("available", available)
    checks.expect_shape("available", mask, shape, "[S, A]")
    if not is_traced(mask):
        if (bad := (mask != 0) & (mask != 1)).any():
            raise InputError(f"available must hold True and False, not {mask[bad][0]}")
        _refuse_dead_ends(mask != 0)
    return mask != 0


def _refuse_dead_ends(available: Numbers) -> None:
    if not (alive := available.any(-1)).all():
        raise InputError(
            f"state {alive.argmin()} has no available action; give a terminal state one action "
            "that stays there"
        )


def available_pairs(available: object, probabilities: Numbers, rewards: Numbers) -> Numbers:
    """Return the mask, less the pairs whose [S, A] or [S, A, W] rewards are −∞."""
    xp = array_module(available, probabilities, rewards)
    forbidden = rewards == -np.inf
    if rewards.ndim == 3:  # impossible outcomes count only if the pair has no other
        possible = probabilities > 0
        forbidden = xp.where(possible.any(-1), (forbidden & possible).any(-1), forbidden.any(-1))
    mask = checked_mask(available, probabilities.shape[:2]) & ~forbidden
    if not is_traced(mask):
        _refuse_dead_ends(mask)
    return mask


def replace_rows(available: Numbers, table: Numbers, rows: ArrayLike) -> Numbers:
    """Replace the unavailable pairs' rows of an [S, A, W] table, which may hold anything."""
    if not is_traced(available) and available.all():
        return table
    return array_module(available, table).where(available[..., None], table, rows)
