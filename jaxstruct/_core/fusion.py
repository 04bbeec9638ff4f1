"""Hints that keep XLA:CPU's kernels few and cheap. None changes a result."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

Tree = TypeVar("Tree")


def materialize(tree: Tree) -> Tree:
    """Make XLA compute these arrays once, instead of again in each kernel that uses them.

    Under a broadcast it would recompute them for each element, which is very slow for random bits.
    """
    if jax.__version_info__ >= (0, 11):
        return lax.optimization_barrier(tree)

    def behind_a_branch() -> Tree:  # jax 0.10 drops barriers before it fuses on a CPU
        blank = jax.tree.map(jnp.zeros_like, tree)
        return lax.cond(lax.optimization_barrier(True), lambda: tree, lambda: blank)

    return lax.platform_dependent(
        cpu=behind_a_branch, default=lambda: lax.optimization_barrier(tree)
    )


def largest_of_each(*arrays: Array) -> tuple[Array, ...]:
    """Return the maximum of each of several float arrays of one shape, in one kernel."""
    lowest = tuple(jnp.array(-jnp.inf, array.dtype) for array in arrays)
    axes = tuple(range(arrays[0].ndim))
    return lax.reduce(arrays, lowest, lambda x, y: tuple(map(lax.max, x, y)), axes)


def reduced(combine: Callable[[Array, Array], Array], x: Array, neutral: ArrayLike) -> Array:
    """Return the maximum or minimum of a vector of integers, in one loop that vectorises.

    XLA splits a plain reduction of over 32 items into windows, but leaves one of two arrays whole.
    """
    start = jnp.asarray(neutral, x.dtype)
    return combine(
        *lax.reduce((x, x), (start, start), lambda u, v: tuple(map(combine, u, v)), (0,))
    )


def any_of(flags: Array) -> Array:
    return reduced(lax.max, flags.astype(jnp.int32), 0) > 0


def fold_rows(combine: Callable[[Array, Array], Array], table: Array) -> Array:
    """Reduce the first axis by combining slices, which vectorises better than XLA's way."""
    while len(table) > 32:
        size = len(table) // 8
        blocks = (table[start : start + size] for start in range(0, 8 * size, size))
        table = materialize(jnp.concatenate([functools.reduce(combine, blocks), table[8 * size :]]))
    return functools.reduce(combine, jnp.unstack(table))
