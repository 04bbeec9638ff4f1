"""The diameter of a known MDP."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import Compensated, rows
from jaxstruct._core.checks import within_limit
from jaxstruct._mdp import limits
from jaxstruct._mdp.model import MDP, checked_mdp, is_valid
from jaxstruct._mdp.solvers import bellman, graph
from jaxstruct._mdp.solvers.average import solve
from jaxstruct._runtime.lanes import lanewise


def diameter(mdp: MDP, *, max_sweeps: int | None = None) -> Array:
    """The longest expected travel time between two states, each by its best policy.

    This is Definition 15 of Asadi (2022). It is infinite when some state cannot reach another,
    and NaN for an invalid traced MDP or when a travel time needs more than `max_sweeps` sweeps.

    >>> float(diameter(MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]])))
    1.0
    """
    mdp = checked_mdp(mdp)
    within_limit("the number of states for a diameter", mdp.n_states, limits.DIAMETER_STATES)
    return _diameter_lanes(mdp, bellman.sweep_cap(max_sweeps, mdp.successors.size))


def one_way_diameter(mdp: MDP, *, max_sweeps: int | None = None) -> Array:
    """The longest expected travel time to a state of highest bias (Osband and Van Roy, 2016).

    It is at most the diameter, infinite when some state cannot get there, and otherwise as
    `diameter`. Of several such states, it takes the first.
    """
    mdp = checked_mdp(mdp)
    solution, cap = solve(mdp), bellman.sweep_cap(max_sweeps, mdp.successors.size)
    return _one_way_lanes(mdp, solution.bias.argmax(), solution.converged, cap)


def _one_way(mdp: MDP, target: Array, valid: Array, cap: Array) -> Array:
    is_target = jax.nn.one_hot(target, mdp.n_states, dtype=jnp.int32)
    reached = graph.best_ahead(is_target, mdp.successors, mdp.probabilities > 0).all()
    time = _longest_time_to(mdp, target, jnp.where(valid & reached, cap, 0))
    return jnp.where(valid & ~reached, jnp.inf, time)


def _longest_time_to(mdp: MDP, target: Array, cap: Array) -> Array:
    """Return the longest expected time to `target`, as an MDP in which each step costs 1."""
    moving = (jnp.arange(mdp.n_states) != target)[:, None]
    moves = jnp.where(moving[..., None], mdp.probabilities, 0)
    costs = jnp.where(moving, -jnp.ones_like(mdp.rewards), 0)
    shortest_path = dataclasses.replace(mdp, probabilities=moves, rewards=costs)
    State = tuple[Compensated, Array, Array]

    def advance(state: State) -> State:
        values, sweeps, _ = state
        block = bellman.next_block(sweeps, cap)
        values = bellman.iterate(shortest_path, values, block, target, 1.0)
        advantages = bellman.advantages(shortest_path, values)
        # The largest update still to come bounds the relative error of every time.
        resolution = bellman.resolution(shortest_path, values, advantages.argmax(-1))
        return values, sweeps + block, abs(rows.largest(advantages)).max() <= resolution.max()

    start = Compensated.zeros(mdp.n_states), jnp.int32(0), jnp.bool_(False)
    values, _, converged = lax.while_loop(lambda now: ~now[2] & (now[1] < cap), advance, start)
    return jnp.where(converged, abs(values.high).max(), jnp.nan)


def _diameter(mdp: MDP, cap: Array) -> Array:
    edges, valid = mdp.probabilities > 0, is_valid(mdp)
    is_first = jax.nn.one_hot(0, mdp.n_states, dtype=jnp.int32)
    communicating = (
        graph.reachable_from(jnp.int32(0), mdp.successors, edges).all()
        & graph.best_ahead(is_first, mdp.successors, edges).all()
    )

    def visit(state: tuple[Array, Array]) -> tuple[Array, Array]:
        target, longest = state
        return target + 1, jnp.maximum(longest, _longest_time_to(mdp, target, cap))

    initial = jnp.where(valid, jnp.where(communicating, 0, jnp.inf), jnp.nan)
    return lax.while_loop(
        lambda state: (state[0] < mdp.n_states) & jnp.isfinite(state[1]),
        visit,
        (jnp.int32(0), initial.astype(mdp.rewards.dtype)),
    )[1]


_diameter_lanes = lanewise(_diameter, "diameter cannot be differentiated")
_one_way_lanes = lanewise(_one_way, "one_way_diameter cannot be differentiated")
