"""The diameter of a known MDP."""

import jax.numpy as jnp
from jax import Array

from jaxstruct._core.checks import warn_if, within_limit
from jaxstruct._mdp import limits
from jaxstruct._mdp.model import MDP, centred, checked_mdp, is_valid
from jaxstruct._mdp.solvers import host
from jaxstruct._mdp.solvers.average import solve
from jaxstruct._runtime.lanes import not_differentiable


def diameter(mdp: MDP, *, max_sweeps: int | None = None) -> Array:
    """The longest expected travel time between two states, each by its best policy.

    This is Definition 15 of Asadi (2022). It is infinite when some state cannot reach another. It
    is NaN for an invalid traced MDP, and, with a warning, if a travel time could not be found.

    >>> float(diameter(MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]])))
    1.0
    """
    mdp = checked_mdp(mdp)
    within_limit("the number of states for a diameter", mdp.n_states, limits.DIAMETER_STATES)
    return _longest_time("diameter", mdp, jnp.arange(mdp.n_states), True, max_sweeps)


def one_way_diameter(mdp: MDP, *, max_sweeps: int | None = None) -> Array:
    """The longest expected travel time to a state of highest bias (Osband and Van Roy, 2016).

    It is at most the diameter, infinite when some state cannot get there, and otherwise as
    `diameter`. Of several such states, it takes the first.
    """
    mdp = checked_mdp(mdp)
    solution = solve(mdp)
    target = solution.bias.argmax(keepdims=True)
    return _longest_time("one_way_diameter", mdp, target, solution.converged, max_sweeps)


def _longest_time(
    name: str, mdp: MDP, targets: Array, usable: Array | bool, max_sweeps: int | None
) -> Array:
    cap = host.sweep_cap(max_sweeps)

    def call(mdp: MDP, targets: Array, usable: Array) -> dict[str, Array]:
        shapes = ("time", (), float), ("is_finite", (), bool)
        return host.on_host("longest_time", shapes, mdp, cap, targets, usable=usable)

    found = not_differentiable(call, f"{name} cannot be differentiated")(
        centred(mdp), targets, usable
    )
    time, cause = found["time"], "the MDP mixes too slowly for its size"
    if max_sweeps is not None:
        cause = f"it takes more than max_sweeps={cap}, or {cause}"
    warn_if(
        is_valid(mdp) & jnp.isnan(time),
        f"{name} is NaN, as a travel time could not be found: {cause}",
    )
    warn_if(
        found["is_finite"] & jnp.isinf(time),
        f"{name} is finite, but too large for {time.dtype}, so it is given as infinity",
    )
    return time
