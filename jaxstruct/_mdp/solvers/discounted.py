"""Discounted value iteration."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import Compensated, PyTree, checks, rows
from jaxstruct._core.loops import while_in_blocks
from jaxstruct._mdp.model import MDP, checked_mdp, is_valid
from jaxstruct._mdp.solvers import bellman
from jaxstruct._runtime.lanes import lanewise

DISCOUNT = checks.Domain("discount", "at least 0 and below 1", lambda x: (x >= 0) & (x < 1))


class DiscountedSolution(PyTree):
    """The result of `solve_discounted`, in the MDP's reward units.

    Attributes:
        values: [S] the best expected sum of discounted rewards.
        policy: [S] an optimal action in each state.
        gaps: [S, A] u(s) − r(s, a) − γ p(·|s, a)·u; never negative.
        converged: False at the sweep cap, and for bad traced input, whose values are NaN.
        sweeps: The number of sweeps made.
    """

    values: Array
    policy: Array
    gaps: Array
    converged: Array
    sweeps: Array


def solve_discounted(
    mdp: MDP, discount: ArrayLike, *, tolerance: ArrayLike = 0.0, max_sweeps: int | None = None
) -> DiscountedSolution:
    """Value iteration: Algorithm 3 of Asadi (2022), updating all states at once.

    It stops once no value changes by more than `tolerance`, the algorithm's θ, or than rounding
    allows. The values are then within θ / (1 − γ) of the optimal ones.

    >>> cycle = MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]])
    >>> [round(value, 4) for value in solve_discounted(cycle, 0.5).values.tolist()]
    [0.6667, 1.3333]
    """
    mdp, cap = checked_mdp(mdp), bellman.sweep_cap(max_sweeps, checked_mdp(mdp).successors.size)
    tolerance = checks.non_negative("tolerance").scalar(tolerance)
    return _solve_lanes(mdp, DISCOUNT.scalar(discount), tolerance, cap)


def _solve(mdp: MDP, discount: Array, tolerance: Array, cap: Array) -> DiscountedSolution:
    valid = is_valid(mdp) & DISCOUNT.holds(discount) & (tolerance >= 0)
    rounding = 4 * jnp.finfo(discount.dtype).eps * abs(mdp.rewards).max()
    State = tuple[Compensated, Array, Array]

    def advantages(values: Compensated) -> Array:
        """r + γ P u − u, from differences of values, which stay small as γ nears 1."""
        ahead = discount * bellman.advantages(mdp, values) + (1 - discount) * mdp.rewards
        return ahead - (1 - discount) * values.high[:, None]

    def sweep(state: State) -> State:
        values, sweeps, _ = state
        change = rows.largest(advantages(values))
        floor = rounding + bellman.resolution(mdp, values, advantages(values).argmax(-1)).max()
        return values.plus(change), sweeps + 1, abs(change).max() <= jnp.maximum(tolerance, floor)

    start = Compensated.zeros(mdp.n_states), jnp.int32(0), jnp.bool_(False)
    values, sweeps, converged = while_in_blocks(
        lambda x: valid & ~x[2] & (x[1] < cap), sweep, start, block=32
    )
    last = advantages(values)
    return DiscountedSolution(
        values=jnp.where(valid, values.high, jnp.nan),
        policy=last.argmax(-1).astype(jnp.int32),
        gaps=jnp.where(valid, rows.largest(last)[:, None] - last, jnp.nan),
        converged=converged,
        sweeps=sweeps,
    )


_solve_lanes = lanewise(_solve, "solve_discounted cannot be differentiated")
