"""The optimal discounted or total reward of a known MDP."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks
from jaxstruct._core.host import Shapes
from jaxstruct._core.offsets import Offset
from jaxstruct._mdp.episodes import refuse_episodic, with_its_endings
from jaxstruct._mdp.model import MDP, centred, checked_mdp, offset_of, rounded
from jaxstruct._mdp.solvers import host
from jaxstruct._runtime.lanes import not_differentiable

DISCOUNT = checks.in_unit_interval("discount")
_TOLERANCE = checks.non_negative("tolerance")
_ENDLESS = {
    1: "is infinite, as a policy can collect positive rewards for ever",
    -1: "is −∞, as no policy is sure to stop paying negative rewards",
    2: "has no limit, as the best policy's rewards never stop",
}


class DiscountedSolution(PyTree):
    r"""The result of `solve_discounted`, in the MDP's reward units.

    Attributes:
        values: [S] the best expected sum $V$ of discounted rewards; NaN for bad traced input.
        policy: [S] an optimal action in each state.
        gaps: [S, A] $V(s) - r(s, a) - \gamma \sum_x p(x \mid s, a) V(x)$. They are never negative,
            and are infinite for an unavailable action.
        converged: Whether the values were found to solve the optimality equation.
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
    r"""Find the best discounted values of an MDP, and a policy that earns them.

    They solve Bellman's equation,

    $$V(s) = \max_a \Big( r(s, a) + \gamma \sum_x p(x \mid s, a) \, V(x) \Big).$$

    By default it uses policy iteration on the host, and `converged` is a proof, as in `solve`. It
    has no derivative.

    Args:
        mdp: An MDP that never restarts. A task from Gymnasium gets its own values, in which an
            ending is worth 0.
        discount: γ, from 0 to 1. It keeps its double precision unless it is traced. At 1 the values
            are total rewards; if one is not finite, the error names the state and the cause.
        tolerance: If this θ is positive, use value iteration instead (Algorithm 3 of Asadi, 2022),
            until no value changes by more than θ. `converged` then means that the values are within
            θ / (1 − γ).
        max_sweeps: Begin with value iteration, and return its values if it reaches this cap.

    Returns:
        The values, an optimal policy and the gaps.

    Examples:
        >>> cycle = MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]])
        >>> [round(value, 4) for value in solve_discounted(cycle, 0.5).values.tolist()]
        [0.6667, 1.3333]
    """
    mdp = checked_mdp(mdp)
    found = solve_exactly(with_its_endings(mdp), exact_discount(discount), tolerance, max_sweeps)
    if mdp.with_endings is None:
        return found
    return dataclasses.replace(
        found, values=found.values[:-1], policy=found.policy[:-1], gaps=found.gaps[:-1]
    )


def solve_exactly(
    mdp: MDP, parts: Offset, tolerance: ArrayLike = 0.0, max_sweeps: int | None = None
) -> DiscountedSolution:
    """As `solve_discounted`, for the endless run, and a discount that is given as two floats."""
    cap = host.sweep_cap(max_sweeps)
    refuse_episodic(mdp, "a discounted value")
    tolerance, states = _TOLERANCE.scalar(tolerance), (mdp.n_states,)
    shapes: Shapes = (
        ("values", states, float),
        ("policy", states, int),
        ("gaps", mdp.rewards.shape, float),
        ("converged", (), bool),
        ("sweeps", (), int),
        ("endless", states, int),
    )

    def call(mdp: MDP, parts: Offset, tolerance: Array) -> dict[str, Array]:
        return host.solved(
            "discounted",
            shapes,
            mdp,
            *parts,
            tolerance,
            usable=DISCOUNT.holds(parts.high) & _TOLERANCE.holds(tolerance),
            cap=cap,
            is_capped=max_sweeps is not None,
        )

    own, level = _without_offset(mdp, parts)
    found = not_differentiable(call, "solve_discounted cannot be differentiated")(
        own, parts, tolerance
    )
    _refuse_endless(found.pop("endless"))
    return DiscountedSolution(**found | {"values": found["values"] + level})


def exact_discount(discount: ArrayLike) -> Offset:
    """Check a discount, and return it as two floats, since 1 − γ needs its last digits."""
    value = DISCOUNT.scalar(discount)
    return (
        Offset(value, 0 * value)
        if checks.is_traced(discount)
        else Offset.of(float(np.asarray(discount)))
    )


def leak(discount: Offset) -> Array:
    """1 − γ."""
    return lax.optimization_barrier(1 - discount.high) - discount.low


def _without_offset(mdp: MDP, discount: Offset) -> tuple[MDP, Array | int]:
    """Return the MDP to solve, and what its offset adds to the values. At γ = 1 it stays in."""
    if (offset := offset_of(mdp)) is None:
        return mdp, 0
    lost = leak(discount)
    own = jax.tree.map(lambda x, y: jnp.where(lost > 0, x, y), centred(mdp), rounded(mdp))
    return own, jnp.where(lost > 0, offset.high / lost, 0)


def _refuse_endless(codes: Array) -> None:
    if not checks.is_traced(codes) and (endless := np.asarray(codes)).any():
        state = np.flatnonzero(endless)[0]
        raise checks.InputError(
            f"at a discount of 1, the total reward from state {state} {_ENDLESS[endless[state]]}; "
            "use a discount below 1, or solve for the average reward"
        )
