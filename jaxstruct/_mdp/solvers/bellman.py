"""Value iteration that stays accurate in float32.

Plain iteration stalls once updates fall below the rounding of the values, near 1e-7 times their
span. Here a value is the sum of two floats, and only differences between a state's value and its
successors' enter an update, so rounding is relative to those differences instead.
"""

import jax.numpy as jnp
from jax import Array

from jaxstruct._core import Compensated, rows
from jaxstruct._core.checks import whole_number
from jaxstruct._core.loops import repeat
from jaxstruct._mdp.model import MDP


def differences(mdp: MDP, values: Array) -> Array:
    """Return [S, A, W] each successor's value minus the state's own."""
    return rows.take(values, mdp.successors) - values[:, None, None]


def advantages(mdp: MDP, values: Compensated) -> Array:
    """Return [S, A] r + P·h − h. At the fixed point, each state's largest is its gain."""
    return mdp.rewards + rows.total(
        mdp.probabilities * (differences(mdp, values.high) + differences(mdp, values.low))
    )


def resolution(mdp: MDP, values: Compensated, policy: Array) -> Array:
    """Return [S] the smallest error in the policy's advantage that rounding cannot explain."""
    scale = abs(mdp.rewards) + rows.total(mdp.probabilities * abs(differences(mdp, values.high)))
    precision = max(4 * float(jnp.finfo(scale.dtype).eps), 1e-13)
    return precision * scale[jnp.arange(mdp.n_states), policy]


def iterate(
    mdp: MDP, values: Compensated, sweeps: Array, anchor: Array, step: float
) -> Compensated:
    """Relative value iteration, which holds the value of state `anchor` fixed."""

    def sweep(values: Compensated) -> Compensated:
        best = rows.largest(advantages(mdp, values))
        return values.plus(step * (best - best[anchor]))

    return repeat(sweep, values, sweeps, block=32)


def next_block(done: Array, cap: Array) -> Array:
    """Return how many sweeps to make before checking convergence again."""
    return jnp.minimum(jnp.maximum(16, done // 8), cap - done)


def sweep_cap(max_sweeps: int | None, entries: int) -> Array:
    """Check the cap. The default is ten million sweeps, or 10¹¹ table entries read if fewer."""
    if max_sweeps is None:
        max_sweeps = max(1, min(10**7, 10**11 // entries))
    return jnp.int32(whole_number("max_sweeps", max_sweeps, 1, 2**31 - 1))
