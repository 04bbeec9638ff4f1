"""Loops that adapt to whether runs are vectorised, as they are on an accelerator.

There, each test of a loop's condition is a round trip to the host. A loop with a fixed number of
iterations needs none.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

LANES = "jaxstruct_lanes"  # the name of the axis over which runs are vectorised
State = TypeVar("State")


def lane_count() -> int | None:
    """Return how many runs are being traced as one, or None if runs are made one at a time."""
    try:
        return lax.axis_size(LANES)
    except NameError:
        return None


def while_in_blocks(
    condition: Callable[[State], Array], body: Callable[[State], State], start: State, block: int
) -> State:
    """As `lax.while_loop`. Vectorised, it asks the host only once in `block` iterations."""
    if lane_count() is None:
        return lax.while_loop(condition, body, start)

    def unless_done(state: State, _: None) -> tuple[State, None]:
        going = condition(state)
        return jax.tree.map(lambda new, old: jnp.where(going, new, old), body(state), state), None

    def several(state: State) -> State:
        return lax.scan(unless_done, state, length=block, unroll=min(block, 8))[0]

    several.__qualname__ = body.__qualname__  # by which profiles name the loop
    return lax.while_loop(condition, several, start)


def repeat(body: Callable[[State], State], start: State, times: Array, block: int) -> State:
    """Apply `body` a traced number of times, in blocks as `while_in_blocks` does."""

    def counted(state: tuple[Array, State]) -> tuple[Array, State]:
        return state[0] + 1, body(state[1])

    counted.__qualname__ = body.__qualname__
    return while_in_blocks(lambda state: state[0] < times, counted, (jnp.int32(0), start), block)[1]
