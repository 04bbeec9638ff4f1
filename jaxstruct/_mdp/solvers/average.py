"""The optimal gain, bias and policy of a known MDP."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import PyTree, rows
from jaxstruct._core.checks import is_traced
from jaxstruct._core.host import Shapes
from jaxstruct._core.offsets import restored
from jaxstruct._mdp.episodes import refuse_episodic
from jaxstruct._mdp.model import MDP, centred, checked_mdp, offset_of
from jaxstruct._mdp.solvers import host, implicit
from jaxstruct._runtime.lanes import not_differentiable


class Solution(PyTree):
    """The result of `solve`, in the MDP's reward units.

    Attributes:
        gain: The best long-run average reward from the start state.
        bias: [S] relative values, 0 at the start state.
        policy: [S] an optimal action in each state.
        gaps: [S, A] Bellman gaps, gain + h(s) − r(s, a) − p(·|s, a)·h; never negative, and infinite
            for an unavailable action.
        constant_gain: Whether every state reachable from the start has that same optimal gain.
        converged: Whether the policy's values were found to solve the optimality equations. If not,
            the figures are those of the last policy, or NaN.
        sweeps: The number of policies that were tested for an improvement.
    """

    gain: Array
    bias: Array
    policy: Array
    gaps: Array
    constant_gain: Array
    converged: Array
    sweeps: Array


def solve(mdp: MDP, *, max_sweeps: int | None = None) -> Solution:
    """Solve an average-reward MDP, periodic and multichain ones included, by policy iteration.

    The work is done on the host, in double precision or more, also under `jit` and `vmap`.
    The gain, the bias and the gaps have exact first derivatives in the transitions and rewards.
    They are refused unless the gain is constant; those of the last two, and all in forward mode,
    also unless the policy has one recurrent class.

    >>> cycle = MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]])
    >>> round(float(solve(cycle).gain), 6)
    0.5
    """
    mdp, cap = checked_mdp(mdp), host.sweep_cap(max_sweeps)
    refuse_episodic(mdp, "solve")
    solution = (
        _differentiable(centred(mdp), cap)
        if is_traced(mdp)
        else solve_with(centred(mdp), (), cap)[0]
    )
    return dataclasses.replace(solution, gain=restored(offset_of(mdp), solution.gain))


def solve_with(
    mdp: MDP, extras: Shapes, cap: int = host.MAX_SWEEPS, derivatives: bool = False
) -> tuple[Solution, list[Array]]:
    """Solve an MDP that has no offset, and return some more results of `objectives.average`."""
    states = (mdp.n_states,)
    rounding = max(float(jnp.finfo(mdp.rewards.dtype).eps), 1e-13)
    shapes: Shapes = (
        ("gain", (), float),
        ("bias", states, float),
        ("policy", states, int),
        ("gaps", mdp.rewards.shape, float),
        ("constant_gain", (), bool),
        ("converged", (), bool),
        ("sweeps", (), int),
    )

    def call(mdp: MDP) -> dict[str, Array]:
        return host.solved(
            "average", shapes + extras, mdp, cap=cap, rounding=rounding, derivatives=derivatives
        )

    found = not_differentiable(call, "solve has first derivatives only")(mdp)
    more = [found.pop(name) for name, _, _ in extras]
    return Solution(**found), more


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _differentiable(mdp: MDP, cap: int) -> Solution:
    return solve_with(mdp, (), cap)[0]


@_differentiable.defjvp
def _solve_jvp(cap: int, primals: tuple[MDP], tangents: tuple[MDP]) -> tuple[Solution, Solution]:
    """By the envelope theorem, the gain changes by the mean change in the policy's advantages."""
    (mdp,), (change,) = primals, tangents
    states, _, width = mdp.successors.shape
    extras = ("occupancy", (states,), float), ("rises", (states, width), float)
    solution, (occupancy, rises) = solve_with(mdp, extras, cap, derivatives=True)
    played = jnp.arange(states), solution.policy
    advantages = change.rewards[played] + (change.probabilities[played] * rises).sum(-1)
    gain = (occupancy * advantages).sum()
    bias = _relative_values(mdp, solution.policy, advantages - gain)

    def ahead(probabilities: Array, values: Array) -> Array:
        return rows.total(probabilities * (values[mdp.successors] - values[:, None, None]))

    gaps = gain - change.rewards - ahead(change.probabilities, solution.bias)
    gaps -= ahead(mdp.probabilities, bias)
    gaps = jnp.where(mdp.available.at[played].set(False), gaps, 0)
    return solution, implicit.with_tangents(solution, gain=gain, bias=bias, gaps=gaps)


def _relative_values(mdp: MDP, policy: Array, rewards: Array) -> Array:
    """Return a policy's bias under [S] rewards of long-run mean 0. It is linear in those."""
    played = jnp.arange(mdp.n_states), policy

    def left_side(values: Array) -> Array:
        return values - rows.total(mdp.probabilities[played] * values[mdp.successors[played]])

    def solution(transposed: bool, _: object, right: Array) -> Array:
        shapes = (("solution", right.shape, float),)
        found = host.solved(
            "poisson", shapes, mdp, policy, right, transposed=transposed, refusal=implicit.UNDEFINED
        )
        return found["solution"]

    solvers = functools.partial(solution, False), functools.partial(solution, True)
    values = lax.custom_linear_solve(left_side, rewards, *solvers)
    return values - values[mdp.start]
