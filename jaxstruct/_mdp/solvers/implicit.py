"""Derivatives of an optimal gain, taken at the fixed point instead of through the iteration."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import Compensated

_STEP = 0.75  # below 1, so that periodic chains settle
_MAX_SWEEPS = 2**22

Advantages = Callable[[Any, Array], Array]  # (model, values) -> [S, A] r + P·values − values


def gain_tangent(
    advantages: Advantages, model: Any, tangent: Any, values: Array, policy: Array, origin: Array
) -> Array:
    """Return the change in the gain: the policy's occupancy times the change in its advantages.

    This is the envelope theorem. `values` solve the model's Bellman equation, and the occupancy is
    that reached from `origin`; the result is NaN if that does not settle. It is linear in
    `tangent`, so it serves reverse mode too.
    """

    def along_policy(model: Any, values: Array) -> Array:
        return advantages(model, values)[jnp.arange(policy.size), policy]

    net_inflow = jax.vjp(functools.partial(along_policy, model), values)[1]
    change = jax.jvp(lambda model: along_policy(model, values), (model,), (tangent,))[1]
    return (_occupancy(lambda mass: net_inflow(mass)[0], origin, values) * change).sum()


def _occupancy(net_inflow: Callable[[Array], Array], origin: Array, like: Array) -> Array:
    State = tuple[Compensated, Array, Array]

    def sweep(state: State) -> State:
        mass, done, needed = state
        flow = net_inflow(mass.high)
        # Rounding hides a slow drift, so go on for twice as long, which squares what is left.
        settled = ~(abs(flow).sum() > 8 * jnp.finfo(like.dtype).eps)
        needed = jnp.where(settled, jnp.minimum(needed, 2 * done + 1), needed)
        return mass.plus(_STEP * flow), done + 1, needed

    start = Compensated(jnp.zeros_like(like).at[origin].set(1), jnp.zeros_like(like))
    mass, _, needed = lax.while_loop(
        lambda state: state[1] < state[2], sweep, (start, jnp.int32(0), jnp.int32(_MAX_SWEEPS))
    )
    return mass.high / jnp.where(needed < _MAX_SWEEPS, mass.high.sum(), jnp.nan)


def only_gain(result: Any, gain_change: Array) -> Any:
    """Return tangents for a result in which all floats but the gain are NaN, not a wrong zero."""

    def unknown(leaf: Array) -> Any:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.full_like(leaf, jnp.nan) * gain_change
        return np.zeros(leaf.shape, jax.dtypes.float0)

    return dataclasses.replace(jax.tree.map(unknown, result), gain=gain_change)
