"""The likelihoods of a sample mean, each with its conjugate prior (Morris, 1983).

A mean of n samples has the variance `noise` · V(μ), where `noise` is the dispersion over n. A
conjugate prior with the mean `centre` counts as 1 / `spread` samples of dispersion 1. So in every
family the posterior mean is (spread · mean + noise · centre) / (spread + noise).

The normal family takes NumPy or JAX arrays. The others take NumPy arrays.
"""

from typing import ClassVar

import numpy as np
from jax import Array
from scipy import special

Floats = np.ndarray | Array
Interval = tuple[np.ndarray, np.ndarray]

_LEAST_SHAPE = 0.04  # below it, a gamma's or a beta's upper quantile falls as its variance grows
_MOST_SHAPE = 1e12  # above it, differences of log gamma functions lose their digits


class Likelihood:
    """The base class. Its own methods are those of the normal family."""

    name: ClassVar[str] = "normal"
    limits: ClassVar[tuple[float, float]] = (-np.inf, np.inf)  # of a sample
    curvature: ClassVar[int] = 0  # the coefficient of μ² in V(μ)

    def variance(self, mean: Floats) -> Floats:
        """V(μ), the variance of a sample whose dispersion is 1."""
        return mean.__array_namespace__().ones_like(mean)

    def smoothed(self, mean: Floats, noise: Floats) -> Floats:
        """Move a mean off the limits of its range, as Jeffreys's prior does."""
        return mean

    def link(self, mean: Floats) -> tuple[Floats, Floats | float]:
        """Return the mean on a scale that has no limits, and its variance there per unit noise."""
        return mean, 1.0

    def log_evidence(self, mean: Floats, noise: Floats, centre: Floats, spread: Floats) -> Floats:
        """The log density of `mean` under a prior, less terms that are the same for all priors."""
        total = spread + noise
        return -((mean - centre) ** 2 / total + total.__array_namespace__().log(total)) / 2

    def interval(self, mean: np.ndarray, variance: np.ndarray, tail: float) -> Interval:
        """The quantiles at `tail` and 1 − `tail` of a distribution with these two moments."""
        margin = -special.ndtri(tail) * np.sqrt(variance)
        return mean - margin, mean + margin


class Binomial(Likelihood):
    name, limits, curvature = "binomial", (0.0, 1.0), -1

    def variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def smoothed(self, mean: Floats, noise: Floats) -> Floats:
        return (mean + noise / 2) / (1 + noise)

    def link(self, mean: Floats) -> tuple[Floats, Floats]:
        return special.logit(mean), 1 / self.variance(mean)

    def log_evidence(self, mean: Floats, noise: Floats, centre: Floats, spread: Floats) -> Floats:
        strength = np.minimum(1 / spread, _MOST_SHAPE)
        a, b = strength * centre, strength * (1 - centre)
        return _log_beta(a + mean / noise, b + (1 - mean) / noise) - _log_beta(a, b)

    def interval(self, mean: np.ndarray, variance: np.ndarray, tail: float) -> Interval:
        least = _LEAST_SHAPE / np.minimum(mean, 1 - mean)
        strength = np.maximum(self.variance(mean) / variance - 1, least)
        a, b = strength * mean, strength * (1 - mean)
        return special.betaincinv(a, b, tail), special.betainccinv(a, b, tail)


class Poisson(Likelihood):
    name, limits = "poisson", (0.0, np.inf)

    def variance(self, mean: Floats) -> Floats:
        return mean

    def smoothed(self, mean: Floats, noise: Floats) -> Floats:
        return np.maximum(mean, noise / 2)

    def link(self, mean: Floats) -> tuple[Floats, Floats]:
        return np.log(mean), 1 / mean

    def log_evidence(self, mean: Floats, noise: Floats, centre: Floats, spread: Floats) -> Floats:
        shape = np.minimum(centre / spread, _MOST_SHAPE)
        return _log_gamma_update(shape, mean / noise, centre / (shape * noise))

    def interval(self, mean: np.ndarray, variance: np.ndarray, tail: float) -> Interval:
        shape = np.maximum(mean**2 / variance, _LEAST_SHAPE)
        scale = mean / shape
        return scale * special.gammaincinv(shape, tail), scale * special.gammainccinv(shape, tail)


class Gamma(Likelihood):
    """The prior of the mean is an inverse gamma distribution."""

    name, limits, curvature = "gamma", (0.0, np.inf), 1

    def variance(self, mean: Floats) -> Floats:
        return mean**2

    def link(self, mean: Floats) -> tuple[Floats, float]:
        return np.log(mean), 1.0

    def log_evidence(self, mean: Floats, noise: Floats, centre: Floats, spread: Floats) -> Floats:
        strength = np.minimum(1 / spread, _MOST_SHAPE)
        return _log_gamma_update(strength + 1, 1 / noise, mean / centre / (strength * noise))

    def interval(self, mean: np.ndarray, variance: np.ndarray, tail: float) -> Interval:
        log_variance = np.log1p(variance / mean**2)
        low, high = super().interval(-log_variance / 2, log_variance, tail)
        return mean * np.exp(low), mean * np.exp(high)


def _log_beta(a: Floats, b: Floats) -> np.ndarray:
    return special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)  # faster than betaln


def _log_gamma_update(shape: Floats, added_shape: Floats, rate_growth: Floats) -> np.ndarray:
    """The log evidence of data that add to a gamma's shape, and multiply its rate by 1 + growth."""
    gammas = special.gammaln(shape + added_shape) - special.gammaln(shape)
    return gammas - shape * np.log1p(rate_growth) - added_shape * np.log1p(1 / rate_growth)


NORMAL, BINOMIAL, POISSON, GAMMA = Likelihood(), Binomial(), Poisson(), Gamma()
LIKELIHOODS = {family.name: family for family in (NORMAL, BINOMIAL, POISSON, GAMMA)}
