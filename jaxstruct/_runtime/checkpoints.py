"""The loop over a run's checkpoints, for the families that take one step at a time."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._runtime.measures import blank_rows


class Timed(Protocol):
    @property
    def time(self) -> Array: ...


State = TypeVar("State", bound=Timed)
Row = TypeVar("Row")


def at_checkpoints(
    advance: Callable[[State, Array], State],
    measure: Callable[[State], Row],
    start: State,
    times: Array,
) -> tuple[State, Row]:
    """`advance` a state to each of `times`. Return the last, and the measures with a row for each.

    This is a `lax.scan` over the times, written so that a GPU can run it as one graph.
    """

    def to_checkpoint(counter: Array, carry: tuple[State, Row]) -> tuple[State, Row]:
        def index(state: State) -> Array:
            # No time is negative. If XLA saw that the index is the loop's counter, it would compute
            # the slices' offsets on the host, and so keep the loop there.
            return counter + (state.time < 0)

        state, rows = carry
        state = advance(state, lax.dynamic_index_in_dim(times, index(state), keepdims=False))
        rows = jax.tree.map(lambda x, row: _with_row(x, row, index(state)), rows, measure(state))
        return state, rows

    rows = blank_rows(lambda: measure(start), times.size)
    return lax.fori_loop(0, times.size, to_checkpoint, (start, rows))


def _with_row(table: Array, row: Array, index: Array, axis: int = 0) -> Array:
    """Write a row. Under `vmap` this stays one kernel, where JAX's own update makes three."""

    @jax.custom_batching.custom_vmap
    def write(table: Array, row: Array, index: Array) -> Array:
        return lax.dynamic_update_index_in_dim(table, row, index, axis)

    @write.def_vmap
    def write_all(size: int, is_batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        table, row, index = (
            x if batched else jnp.broadcast_to(x, (size, *x.shape))
            for x, batched in zip(arrays, is_batched, strict=True)
        )
        return _with_row(table, row, index[0], axis + 1), True  # all runs share their checkpoints

    return write(table, row, index)
