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
    r"""The result of `solve`, in the MDP's reward units.

    Attributes:
        gain: The best long-run average reward $g$ from the start state.
        bias: [S] the relative values $h$, 0 at the start state.
        policy: [S] an optimal action in each state.
        gaps: [S, A] the Bellman gaps $g + h(s) - r(s, a) - \sum_x p(x \mid s, a) h(x)$. They are
            never negative, and are infinite for an unavailable action.
        constant_gain: Whether every state reachable from the start has that same optimal gain.
        converged: Whether the policy was proved optimal. If not, the figures are those of the last
            policy, or NaN, and `simulate` refuses the MDP.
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
    r"""Find the best long-run average reward of an MDP, and a policy that earns it.

    Multichain policy iteration finds the gain $g$ and the bias $h$ that solve

    $$g(s) = \max_a \sum_x p(x \mid s, a) \, g(x), \qquad
    g(s) + h(s) = \max_a \Big( r(s, a) + \sum_x p(x \mid s, a) \, h(x) \Big),$$

    where the second maximum is over the actions that attain the first. So periodic chains, several
    recurrent classes and rare transitions are all solved correctly.

    **`converged` is a proof.** The returned policy is evaluated, and both equations are checked at
    every pair, each against the size of its own terms. So the result is exact for an MDP whose
    every probability and reward is within a relative 10⁻¹² of yours.

    **It runs on the host**, in double precision. A chain that mixes too slowly for that is solved
    again in decimal arithmetic. On an MDP too large for decimal arithmetic, terms below 10⁻²⁴ of
    the smallest reward count as 0, which matters only to a policy that needs over 10¹⁸ steps to
    settle. Under `jit` or `vmap`, a traced MDP costs one call back to Python for the whole batch,
    and an MDP that the function closes over is solved once. That call needs JAX's CPU backend, so
    if you set `JAX_PLATFORMS`, write `cuda,cpu`.

    **Derivatives.** The gain, the bias and the gaps have exact first derivatives in the transitions
    and rewards. They are refused unless the gain is constant. Those of the bias and the gaps, and
    all in forward mode, also need the policy to have one recurrent class.

    Args:
        mdp: An MDP that never restarts. A task from Gymnasium is solved as an endless run.
        max_sweeps: The most policies to test; 10⁷ by default.

    Returns:
        The gain, the bias, an optimal policy and the gaps.

    Examples:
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
