"""The loop over a run's checkpoints, for the families that take one step at a time."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._runtime.measures import blank_rows

State = TypeVar("State")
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

    def to_checkpoint(_: Array, carry: tuple[Array, State, Row]) -> tuple[Array, State, Row]:
        index, state, rows = carry
        stop = lax.dynamic_index_in_dim(times, index, keepdims=False)
        state = advance(state, stop)
        rows = jax.tree.map(
            lambda table, row: lax.dynamic_update_index_in_dim(table, row, index, 0),
            rows,
            measure(state),
        )
        # Every time is positive. If XLA saw that the index is the loop's counter, it would compute
        # the slices' offsets on the host, and so keep the loop there.
        return index + (stop > 0), state, rows

    rows = blank_rows(lambda: measure(start), times.size)
    _, end, rows = lax.fori_loop(0, times.size, to_checkpoint, (jnp.int32(0), start, rows))
    return end, rows
