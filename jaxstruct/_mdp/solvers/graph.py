"""Reachability along [S, A, W] successor lists, of which `edges` marks the usable entries."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxstruct._core import rows
from jaxstruct._core.loops import while_in_blocks


def _until_fixed(grow: Callable[[Array], Array], initial: Array) -> Array:
    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        grown = grow(state[0])
        return grown, (grown > state[0]).any()

    return while_in_blocks(lambda state: state[1], step, (initial, jnp.bool_(True)), block=8)[0]


def reachable_from(source: Array, successors: Array, edges: Array) -> Array:
    """Return [S] whether each state can be reached from `source`."""
    return _until_fixed(
        lambda seen: seen.at[successors].max(edges & seen[:, None, None]),
        jnp.arange(successors.shape[0]) == source,
    )


def best_ahead(values: Array, successors: Array, edges: Array) -> Array:
    """Return [S] the largest of `values` over the states that each state can reach."""

    def grow(best: Array) -> Array:
        ahead = jnp.where(edges, rows.take(best, successors), best[:, None, None])
        return jnp.maximum(best, rows.largest(rows.largest(ahead)))

    return _until_fixed(grow, values)
