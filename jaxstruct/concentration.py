"""The concentration bounds of Asadi (2022), Section 2.1, and intervals for a probability.

A tail bound is a probability, capped at 1. A radius is one-sided: pass δ / 2 for both sides.
Arguments broadcast and may be traced; a bad traced one gives NaN.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks
from jaxstruct._stats import intervals, laplace

__all__ = [
    "union", "markov", "chebyshev", "chernoff", "hoeffding", "sub_gaussian",
    "fixed_time_radius", "laplace_radius",
    "kl_interval", "bernstein_interval", "empirical_bernstein_interval",
]  # fmt: skip

_EPSILON = checks.positive("epsilon")


def _size(name: str, value: ArrayLike) -> Array:
    return checks.non_negative(name).or_nan(value)


def union(probabilities: ArrayLike) -> Array:
    """Lemma 1: the chance that any of the events on the last axis happens."""
    each = checks.in_unit_interval("probabilities").or_nan(probabilities)
    return jnp.minimum(jnp.atleast_1d(each).sum(-1), 1)


def markov(epsilon: ArrayLike, mean: ArrayLike) -> Array:
    """Theorem 1: P(X ≥ ε) ≤ E[X] / ε, for X ≥ 0. Theorem 2 is `markov(φ(ε), E[φ(X)])`."""
    return jnp.minimum(_size("mean", mean) / _EPSILON.or_nan(epsilon), 1)


def chernoff(epsilon: ArrayLike, log_mgf: Callable[[Array], Array], rates: ArrayLike) -> Array:
    """Theorem 3: P(X ≥ ε) ≤ exp(−λ ε) E[exp(λ X)], at the best of the `rates` λ.

    `log_mgf` maps λ to ln E[exp(λ X)].

    >>> round(float(chernoff(2, lambda rate: rate**2 / 2, [1, 2, 3])), 4)
    0.1353
    """
    if not callable(log_mgf):
        raise checks.InputError(f"log_mgf must be a function, not a {type(log_mgf).__name__}")
    rates = checks.positive("rates").or_nan(rates).ravel()
    exponents = (
        log_mgf(rates) - rates * checks.floats(checks.numbers("epsilon", epsilon))[..., None]
    )
    return jnp.minimum(jnp.exp(exponents.min(-1)), 1)


def chebyshev(epsilon: ArrayLike, variance: ArrayLike) -> Array:
    """Theorem 4: P(|X − E[X]| ≥ ε) ≤ Var(X) / ε²."""
    return jnp.minimum(_size("variance", variance) / _EPSILON.or_nan(epsilon) ** 2, 1)


def sub_gaussian(epsilon: ArrayLike, n: ArrayLike = 1, *, sigma: ArrayLike = 1.0) -> Array:
    """Theorem 6 and Corollary 1: P(μ̂ − μ ≥ ε) ≤ exp(−n ε² / 2σ²), for a mean of n samples."""
    ratio = _size("epsilon", epsilon) / checks.positive("sigma").or_nan(sigma)
    return jnp.exp(-_size("n", n) * ratio**2 / 2)


def hoeffding(epsilon: ArrayLike, n: ArrayLike, *, width: ArrayLike = 1.0) -> Array:
    """Theorem 5: the same for samples in a range of that `width`, which is 2σ by Lemma 2."""
    return sub_gaussian(epsilon, n, sigma=checks.positive("width").or_nan(width) / 2)


def fixed_time_radius(n: ArrayLike, delta: ArrayLike, *, sigma: ArrayLike = 0.5) -> Array:
    """(2.18): σ √(2 ln(1/δ) / n), for one n chosen in advance. σ = 0.5 suits samples in [0, 1]."""
    return _size("sigma", sigma) * jnp.sqrt(2 * laplace.log_risk(delta, 1) / _size("n", n))


def laplace_radius(n: ArrayLike, delta: ArrayLike, *, sigma: ArrayLike = 0.5) -> Array:
    """Lemmas 3 and 4: σ √(2 (1 + 1/n) ln(√(n + 1) / δ) / n), for all n at once."""
    n = _size("n", n)
    radius = _size("sigma", sigma) * laplace.radius(n, 2.0, laplace.log_risk(delta, 1))
    return jnp.where(n == 0, jnp.inf, radius)


def _arguments(mean: ArrayLike, n: ArrayLike, delta: ArrayLike) -> list[Array]:
    mean, n = checks.in_unit_interval("mean").or_nan(mean), _size("n", n)
    log_risk = laplace.log_risk(delta, 1)
    return list(jnp.broadcast_arrays(mean + 0 * (n + log_risk), n, log_risk))


def kl_interval(mean: ArrayLike, n: ArrayLike, delta: ArrayLike) -> tuple[Array, Array]:
    """The least and greatest q with n KL(mean, q) ≤ ln(1/δ). Each end has risk δ at a fixed n."""
    return intervals.kl(*_arguments(mean, n, delta))


def bernstein_interval(
    mean: ArrayLike, n: ArrayLike, delta: ArrayLike, *, printed: bool = False
) -> tuple[Array, Array]:
    """UCRL3's interval for a probability (Bourel, Maillard and Talebi, 2020), with δ for each test.

    It holds for all n at once. The `printed` form does not: its upper end is too low above ½.
    """
    mean, n, log_risk = _arguments(mean, n, delta)
    return intervals.bernstein(mean, n, log_risk, printed)


def empirical_bernstein_interval(
    mean: ArrayLike, n: ArrayLike, delta: ArrayLike
) -> tuple[Array, Array]:
    """UCRL2B's interval: mean ± (2 √(mean (1 − mean) L / n) + 6 L / n), with L = ln(n / δ)."""
    return intervals.empirical_bernstein(*_arguments(mean, n, delta))
