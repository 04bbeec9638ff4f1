"""The formula shared by all the time-uniform radii that come from the Laplace method."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import checks

REWARD_FACTOR = 0.5


def samples(n: ArrayLike) -> Array:
    """Return a count as a float of at least 1, so that it can divide."""
    return jnp.maximum(checks.floats(checks.numbers("a count", n)), 1)


def log_risk(delta: ArrayLike, events: ArrayLike) -> Array:
    """ln(events / δ), without forming a ratio that could overflow."""
    return jnp.log(samples(events)) - jnp.log(checks.DELTA.or_nan(delta))


def radius(n: ArrayLike, factor: ArrayLike, log_term: ArrayLike) -> Array:
    """√(factor · (1 + 1/n) · (ln √(n + 1) + log_term) / n), with n at least 1."""
    n = samples(n)
    return jnp.sqrt(checks.floats(factor)) * jnp.sqrt((jnp.log(n + 1) / 2 + log_term) * (n + 1)) / n


def l1_terms(n_states: int) -> tuple[float, float]:
    """Return the factor of an L1 radius and its ln(2^S − 2). Both are 0 for a single state."""
    if n_states == 1:
        return 0.0, 0.0
    return 2.0, n_states * math.log(2) + math.log1p(-(2.0 ** (1 - n_states)))


def least_samples(enough: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """Return the least n ≥ 1 at which a monotone test holds, or infinity if none below 2⁶⁰ does."""

    def try_bit(short: Array, bit: Array) -> tuple[Array, None]:
        return jnp.where(enough(short + bit), short, short + bit), None

    bits = jnp.asarray([2.0**power for power in range(60, -1, -1)])
    short, _ = lax.scan(try_bit, jnp.zeros(shape), bits)  # the largest n that is too small
    return jnp.where(enough(bits[0]), short + 1, jnp.inf)
