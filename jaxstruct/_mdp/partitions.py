"""Partitions of the [S, A] pairs, given as labels below S·A, and sums over their classes."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import rows
from jaxstruct._core.checks import expect_shape, indices, numbers


def singletons(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def labels_in_range(
    classes: object, shape: tuple[int, ...], mask: Array | None = None
) -> tuple[Array, Array]:
    """Check labels. Return a copy that is safe to index with, and whether they were valid.

    Pairs outside the `mask` may have any label, and are put together under an unused one.
    """
    size, labels = math.prod(shape), numbers("classes", classes)
    expect_shape("classes", labels, shape, "[S, A]")
    labels = indices("classes", labels if mask is None else jnp.where(mask, labels, 0), size)
    safe = jnp.clip(labels, 0, size - 1)
    valid = (safe == labels).all()
    if mask is not None:
        safe = jnp.where(
            mask, safe, by_label(mask.astype(jnp.int32), safe).argmin().astype(jnp.int32)
        )
    return safe, valid


def renumber(labels: Array, mask: Array | None = None) -> Array:
    """Number the classes 0, 1, ... in order of first appearance. Pairs outside `mask` get −1."""
    flat = (labels if mask is None else jnp.where(mask, labels, 0)).ravel()
    index = singletons(flat.shape)
    places = index if mask is None else jnp.where(mask.ravel(), index, flat.size - 1)
    leader = rows.take(jnp.full_like(index, flat.size).at[flat].min(places), flat)
    leads = leader == index if mask is None else (leader == index) & mask.ravel()
    numbered = rows.take(jnp.cumsum(leads, dtype=jnp.int32) - 1, leader).reshape(labels.shape)
    return numbered if mask is None else jnp.where(mask, numbered, -1)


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
