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


def fold(combine: Callable[[Array, Array], Array], x: Array, neutral: ArrayLike) -> Array:
    """Reduce a short vector in one kernel; XLA splits a plain reduction past 32 items in two."""
    # XLA leaves a reduction of two arrays whole. They are equal, and crossed so that both stay.
    start = jnp.asarray(neutral, x.dtype)
    both = lax.reduce(
        (x, x), (start, start), lambda u, v: (combine(u[1], v[0]), combine(u[0], v[1])), (0,)
    )
    return both[0]


def fold_rows(combine: Callable[[Array, Array], Array], table: Array) -> Array:
    """Reduce the first axis by combining slices, which vectorises better than XLA's way."""
    while len(table) > 32:
        size = len(table) // 8
        blocks = (table[start : start + size] for start in range(0, 8 * size, size))
        table = materialize(jnp.concatenate([functools.reduce(combine, blocks), table[8 * size :]]))
    return functools.reduce(combine, jnp.unstack(table))
