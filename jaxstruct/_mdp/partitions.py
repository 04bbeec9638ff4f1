"""Partitions of the [S, A] pairs, given as labels below S·A, and sums over their classes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import rows
from jaxstruct._core.checks import expect_shape, indices


def singletons(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def labels_in_range(classes: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Check labels. Return a copy that is safe to index with, and whether they were valid."""
    size = math.prod(shape)
    labels = indices("classes", classes, size)
    expect_shape("classes", labels, shape, "[S, A]")
    safe = jnp.clip(labels, 0, size - 1)
    return safe, (safe == labels).all()


def renumber(labels: Array) -> Array:
    """Number the classes 0, 1, ... in order of first appearance."""
    flat = labels.ravel()
    index = singletons(flat.shape)
    leader = rows.take(jnp.full_like(index, flat.size).at[flat].min(index), flat)
    number = jnp.cumsum(leader == index, dtype=jnp.int32) - 1
    return rows.take(number, leader).reshape(labels.shape)


def by_label(values: Array, labels: Array) -> Array:
    """Sum [S, A, ...] values into [S·A, ...], indexed by label."""
    blank = jnp.zeros((labels.size, *values.shape[labels.ndim :]), values.dtype)
    return blank.at[labels].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def class_total(values: Array, labels: Array) -> Array:
    """Return for each pair the sum of `values` over its class."""
    return rows.take(by_label(values, labels), labels)


def class_mean(values: Array, visits: Array, class_visits: Array, labels: Array) -> Array:
    """Return for each pair the count-weighted mean over its class of `values` in [0, 1]."""
    share = visits.astype(values.dtype) / jnp.maximum(class_visits, 1).astype(values.dtype)
    mean = _exact_total(share * values, labels)
    return jnp.where(jnp.isnan(values), jnp.nan, mean)


@jax.custom_jvp
def _exact_total(shares: Array, labels: Array) -> Array:
    # A GPU adds colliding floats in no fixed order, and a run must depend on its key alone.
    # Integers add exactly, so the shares, which total at most 1, are summed in fixed point.
    integer, unit = (jnp.int64, 2.0**62) if shares.dtype == jnp.float64 else (jnp.int32, 2.0**30)
    return class_total(jnp.round(shares * unit).astype(integer), labels).astype(shares.dtype) / unit


_exact_total.defjvps(lambda tangent, _, shares, labels: class_total(tangent, labels), None)
