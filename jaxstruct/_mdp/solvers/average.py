"""The optimal gain, bias and policy of a known MDP."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import Compensated, PyTree, rows
from jaxstruct._core.loops import repeat
from jaxstruct._mdp.model import MDP, checked_mdp, is_valid
from jaxstruct._mdp.solvers import bellman, graph, implicit
from jaxstruct._runtime.lanes import lanewise

# A step below 1 is the aperiodicity transform (Puterman, 2014): without it,
# iteration on a periodic chain never settles.
_STEP = 0.75


class Solution(PyTree):
    """The result of `solve`, in the MDP's reward units.

    Attributes:
        gain: The best long-run average reward from the start state.
        bias: [S] relative values, 0 at the start state.
        policy: [S] an optimal action in each state.
        gaps: [S, A] Bellman gaps, gain + h(s) − r(s, a) − p(·|s, a)·h; never negative.
        constant_gain: Whether every state reachable from the start has that same optimal gain.
        converged: False at the sweep cap, and for an invalid traced MDP, whose gain is NaN.
        sweeps: The number of sweeps made.
    """

    gain: Array
    bias: Array
    policy: Array
    gaps: Array
    constant_gain: Array
    converged: Array
    sweeps: Array


def solve(mdp: MDP, *, max_sweeps: int | None = None) -> Solution:
    """Solve an average-reward MDP, periodic and multichain ones included.

    Iteration goes on until the gain is known to within rounding. `max_sweeps` defaults to ten
    million, or fewer for a large MDP.

    The gain has exact derivatives in the transitions and rewards; they are NaN unless it is
    constant. Those of the bias and the gaps are NaN.

    >>> cycle = MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]])
    >>> round(float(solve(cycle).gain), 6)
    0.5
    """
    mdp = checked_mdp(mdp)
    return _differentiable(mdp, bellman.sweep_cap(max_sweeps, mdp.successors.size))


class _Convergence(NamedTuple):
    constant: Array  # the states reachable from the start share one gain
    uniform: Array  # all states do
    converged: Array
    finished: Array


def _check_convergence(mdp: MDP, values: Compensated, reachable: Array) -> _Convergence:
    """Decide from each state's best advantage, which tends to its gain, whether to stop.

    Over a set of states that cannot be left, their least and greatest bracket every gain. So a
    narrow bracket proves one shared gain, and two disjoint brackets prove different ones.
    """
    advantages = bellman.advantages(mdp, values)
    gains, policy = rows.largest(advantages), advantages.argmax(-1)
    resolution = bellman.resolution(mdp, values, policy)
    everywhere = jnp.ones_like(reachable)

    def margin(among: Array) -> Array:
        return resolution.max(where=among, initial=0)

    def excess(tops: Array, bottoms: Array, among: Array) -> Array:
        return tops.max(where=among, initial=-jnp.inf) - bottoms.min(where=among, initial=jnp.inf)

    constant = excess(gains, gains, reachable) <= margin(reachable)
    uniform = excess(gains, gains, everywhere) <= margin(everywhere)

    # At the limit no action leads to a higher gain on average, and the policy's keeps it.
    chosen = jnp.arange(mdp.n_actions) == policy[:, None]
    drift = rows.total(mdp.probabilities * bellman.differences(mdp, gains))
    settled = (jnp.where(chosen, abs(drift), drift) <= margin(everywhere)).all()
    edges = (mdp.probabilities > 0) & settled & ~(uniform & constant)  # none: skip the search
    at_most = graph.best_ahead(gains, mdp.successors, edges)
    at_least = -graph.best_ahead(-gains, mdp.successors, edges & chosen[..., None])

    def differs(among: Array) -> Array:
        return settled & (excess(at_least, at_most, among) > margin(among) / 2)

    converged = constant | differs(reachable)
    return _Convergence(constant, uniform, converged, converged & (uniform | differs(everywhere)))


def _solve(mdp: MDP, cap: Array) -> Solution:
    valid = is_valid(mdp)
    reachable = graph.reachable_from(mdp.start, mdp.successors, mdp.probabilities > 0)
    State = tuple[Compensated, Array, _Convergence]

    def advance(state: State) -> State:
        values, sweeps, _ = state
        block = bellman.next_block(sweeps, cap)
        values = bellman.iterate(mdp, values, block, mdp.start, _STEP)
        return values, sweeps + block, _check_convergence(mdp, values, reachable)

    values, sweeps, convergence = lax.while_loop(
        lambda state: valid & ~state[2].finished & (state[1] < cap),
        advance,
        (Compensated.zeros(mdp.n_states), jnp.int32(0), _Convergence(*[jnp.bool_(False)] * 4)),
    )
    advantages = bellman.advantages(mdp, values)
    best, policy = rows.largest(advantages), advantages.argmax(-1).astype(jnp.int32)

    # With several gains the values drift apart, and states between two basins round badly.
    # Averaging along the policy removes that error.
    def average(gains: Array) -> Array:
        drift = rows.total(mdp.probabilities * bellman.differences(mdp, gains))
        return gains + _STEP * drift[jnp.arange(mdp.n_states), policy]

    one_gain = convergence.uniform & convergence.constant
    extra = jnp.where(one_gain | ~convergence.finished, 0, sweeps)
    gains = repeat(average, best, extra, block=32)
    lowest = best.min(where=reachable, initial=jnp.inf)
    highest = best.max(where=reachable, initial=-jnp.inf)
    gain = jnp.where(convergence.constant, lowest / 2 + highest / 2, gains[mdp.start])
    drifted = (extra > 0) & ~(reachable & convergence.constant)
    bias = values.high - jnp.where(drifted, _STEP * sweeps * (gains - gain), 0)
    return Solution(
        gain=jnp.where(valid, gain, jnp.nan),
        bias=jnp.where(valid, bias, jnp.nan),
        policy=policy,
        gaps=jnp.where(valid, best[:, None] - advantages, jnp.nan),
        constant_gain=convergence.constant,
        converged=convergence.converged,
        sweeps=sweeps,
    )


_solve_lanes = lanewise(_solve, "solve has first derivatives only")


@jax.custom_jvp
def _differentiable(mdp: MDP, cap: Array) -> Solution:
    return _solve_lanes(mdp, cap)


@_differentiable.defjvp
def _solve_jvp(
    primals: tuple[MDP, Array], tangents: tuple[MDP, Array]
) -> tuple[Solution, Solution]:
    mdp, solution = primals[0], _solve_lanes(*primals)

    def advantages(mdp: MDP, bias: Array) -> Array:
        return mdp.rewards + rows.total(mdp.probabilities * bellman.differences(mdp, bias))

    change = implicit.gain_tangent(
        advantages, mdp, tangents[0], solution.bias, solution.policy, mdp.start
    )
    return solution, implicit.only_gain(
        solution, change * jnp.where(solution.constant_gain, 1, jnp.nan)
    )
