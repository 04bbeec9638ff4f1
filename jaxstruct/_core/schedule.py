"""The two schedules of a batch of runs, and loops that suit each.

A run is written once. On the sequential schedule it is traced as it stands. On the parallel one it
is traced by `in_parallel`, as one lane of a `vmap`, and this is the only place where that choice is
made. A few loops have a faster form for each schedule. They ask `is_parallel`, because they are
also called from users' learners, whose methods have no argument for the schedule.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Carry = TypeVar("Carry")
Lane = TypeVar("Lane")
Result = TypeVar("Result")

_AXIS = "jaxstruct_lanes"
_LANES = jax.make_user_context(None)  # part of the key of JAX's caches, unlike a Python variable


def in_parallel(run: Callable[[Lane], Result], lanes: Lane) -> Result:
    """Map `run` over the first axis of `lanes`, on the parallel schedule."""
    with _LANES(len(jax.tree.leaves(lanes)[0])):
        return jax.vmap(run, axis_name=_AXIS)(lanes)


def as_batch_of_one(run: Callable[[], Result]) -> Result:
    """Call `run` on the parallel schedule, with no other lane beside it."""
    return jax.tree.map(lambda leaf: leaf[0], in_parallel(lambda _: run(), jnp.zeros(1)))


def is_parallel() -> bool:
    return _LANES.value is not None


def width() -> int:
    """Return the number of runs that advance together."""
    return _LANES.value or 1


def total(number: Array) -> Array:
    """Sum an integer or a flag over the runs that advance together."""
    number = jnp.asarray(number, jnp.int32)
    return lax.psum(number, _AXIS) if is_parallel() else number


def least(number: Array) -> Array:
    return lax.pmin(number, _AXIS) if is_parallel() else number


def any_run(flag: Array) -> Array:
    """Return whether a flag is set in any of those runs. A loop on it needs no select per lane."""
    return total(flag) > 0 if is_parallel() else flag


def while_in_blocks(
    condition: Callable[[Carry], Array], body: Callable[[Carry], Carry], start: Carry, block: int
) -> Carry:
    """As `lax.while_loop`, but the parallel schedule tests once in `block` iterations.

    On an accelerator each test is a round trip to the host.
    """
    if not is_parallel():
        return lax.while_loop(condition, body, start)

    def unless_done(carry: Carry, _: None) -> tuple[Carry, None]:
        return where(condition(carry), body(carry), carry), None

    def several(carry: Carry) -> Carry:
        return lax.scan(unless_done, carry, length=block, unroll=min(block, 8))[0]

    several.__qualname__ = body.__qualname__  # by which profiles name the loop
    return lax.while_loop(condition, several, start)


def where(flag: Array, new: Carry, old: Carry) -> Carry:
    """Select between two pytrees. An array that is the same in both costs nothing."""
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(flag, x, y), new, old)
