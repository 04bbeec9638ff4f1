"""Simulated populations: the agents' true means, and where their samples come from."""

from typing import ClassVar, TypedDict

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme import limits
from jaxstruct._colme.parameters import in_default_precision
from jaxstruct._colme.protocol import checked_sigma, expect_by_agent
from jaxstruct._colme.sample_checks import checked_dimension, refuse_unresolvable, resolvable
from jaxstruct._core import PyTree, checks, random, static
from jaxstruct._core.checks import MEANS, SIGMA
from jaxstruct._core.offsets import Offset, find_offset, find_offsets

RATES = checks.in_unit_interval("rates")


class Population(PyTree):
    """Agents and their sample streams: `true_means` at a time, and a `sample` around those.

    Attributes:
        levels: [class] or [class, d] the distinct means, or None if they are unknown or may move.
        labels: [agent] each agent's class, or None if every run draws them.
        n_agents: Static.
        offset: If the samples lie far from 0, what was taken from them and from `levels`.
        rates: Each agent's chance of a sample at a step, or None if it is certain.
        dimension: d, if the means are vectors. Static.
        has_features: Whether a sample is d features and a response. Static.
    """

    levels: Array | None
    labels: Array | None
    n_agents: int = static(0)
    offset: Offset | None = None
    rates: Array | None = None
    dimension: int | None = static(None)
    has_features: bool = static(False)

    drifts: ClassVar[bool] = False  # whether the true means may change with time

    @property
    def has_means(self) -> bool:
        return self.drifts or self.levels is not None

    @property
    def n_classes(self) -> int:
        """The number of groups in `by_class`. Agents whose means may move are all one group."""
        return int(self.drifts) if self.levels is None else len(self.levels)

    @property
    def is_ragged(self) -> bool:
        return self.rates is not None

    @property
    def width(self) -> int:
        """The numbers in one sample."""
        return (self.dimension or 1) + self.has_features

    def draw_labels(self, key: Array) -> Array:
        if self.labels is not None:
            return self.labels
        words = random.bits(key, jnp.arange(self.n_agents), 0)[0]
        return (words % self.n_classes).astype(jnp.int32)

    def true_means(self, key: Array, time: Array) -> Array | None:
        """[agent, ...] the means of step `time`, counted from 0. All steps share the key."""
        return None if self.levels is None else self.levels[self.draw_labels(key)]

    def sample(self, key: Array, means: Array | None, time: Array) -> Array:
        """[agent, ...] the samples of step `time`, counted from 0; NaN where none arrives."""
        values = self.values(key, means, time)
        if self.rates is None:
            return values
        return jnp.where(self.arrivals(key, time, self.rates), values.T, jnp.nan).T

    def arrivals(self, key: Array, time: Array, rates: ArrayLike) -> Array:
        words = random.bits(key, time, jnp.arange(self.n_agents))[1]
        return random.bernoulli(words, checks.floats(rates)) > 0

    def words(self, key: Array, time: Array, *shape: int) -> Array:
        """Return [agent, *shape] random words for a step."""
        positions = jnp.arange(self.n_agents * int(np.prod(shape))).reshape(self.n_agents, *shape)
        return random.bits(key, time, positions)[0]

    def values(self, key: Array, means: Array | None, time: Array) -> Array:
        raise NotImplementedError

    def held_out_error(self, key: Array, estimates: Array) -> Array | None:
        return None

    def is_valid(self) -> ArrayLike:
        valid = self.levels is None or MEANS.holds(self.levels).all()
        return valid & (self.rates is None or RATES.holds(self.rates).all())

    def check(self, horizon: int, sigma: Array) -> None:
        """Refuse samples that are too few for `horizon`, or too large to resolve `sigma`."""

    def spread(self) -> np.ndarray:
        """Return how far an agent's samples differ. Only a population with an offset is asked."""
        raise NotImplementedError


class Gaussian(Population):
    sigma: Array

    def values(self, key: Array, means: Array | None, time: Array) -> Array:
        assert means is not None
        return means + random.normal(self.words(key, time, *means.shape[1:]).T, self.sigma).T

    def is_valid(self) -> ArrayLike:
        assert self.levels is not None
        resolves = resolvable(self.levels, self.sigma.min()).all()
        return SIGMA.holds(self.sigma).all() & resolves & super().is_valid()

    def check(self, horizon: int, sigma: Array) -> None:
        if not checks.is_traced(self.levels, sigma):
            refuse_unresolvable(np.asarray(self.levels), np.asarray(sigma))

    def spread(self) -> np.ndarray:
        return np.min(np.asarray(self.sigma))


class Linear(Gaussian):
    def values(self, key: Array, means: Array | None, time: Array) -> Array:
        assert means is not None
        draws = random.normal(self.words(key, time, self.width))
        return draws.at[:, -1].set((draws[:, :-1] * means).sum(1) + self.sigma * draws[:, -1])


class Bernoulli(Population):
    def values(self, key: Array, means: Array | None, time: Array) -> Array:
        assert means is not None
        return random.bernoulli(self.words(key, time, *means.shape[1:]), means)

    def is_valid(self) -> ArrayLike:
        return checks.BERNOULLI_MEANS.holds(self.levels).all() & super().is_valid()


class Classes(TypedDict):
    """The fields of a population that its means determine."""

    levels: Array | None
    labels: Array | None
    n_agents: int
    dimension: int | None


def classes_of(
    means: object, n_agents: int | None, domain: checks.Domain, offset: Offset | None = None
) -> Classes:
    means, dimension = checks.numbers("means", means), None
    if means.ndim == 2:
        dimension = checked_dimension(means.shape[1])
    checks.vector("means", means[:, 0] if dimension else means, "means", limits.AGENTS)
    size = len(means) if n_agents is None else n_agents
    size = checks.whole_number("n_agents", size, 1, limits.AGENTS)
    if offset is not None:
        means = (
            means - offset.high if checks.is_traced(means) else means.astype(float) - offset.exact()
        )
    levels, labels = domain.check(means), None
    if n_agents is None:
        numbers = np.arange(size)
        if not checks.is_traced(means):
            distinct, numbers = np.unique(means, return_inverse=True, axis=0 if dimension else None)
            levels = checks.floats(distinct)
        labels = jnp.asarray(numbers, jnp.int32).ravel()
    if dimension:
        checks.within_limit("the number of distinct vectors", len(levels), limits.DENSE_AGENTS)
    return {"levels": levels, "labels": labels, "n_agents": size, "dimension": dimension}


def _checked(population: Population) -> Population:
    for name in ("rates", "sigma"):
        expect_by_agent(name, getattr(population, name, None), population.n_agents)
    return population


def _rates(rates: object) -> Array | None:
    return None if rates is None else RATES.check(rates)


def _sigma(sigma: object) -> Array:
    if (checked := checked_sigma(sigma)) is None:
        raise checks.InputError("a simulated population needs its sigma")
    return checked


def gaussian(
    means: npt.ArrayLike,
    sigma: npt.ArrayLike,
    *,
    n_agents: int | None = None,
    rates: npt.ArrayLike | None = None,
) -> Population:
    """A population with Gaussian samples.

    Args:
        means: One entry for each agent: a number, or a vector of at most 32.
        sigma: The standard deviation: one number, or one for each agent.
        n_agents: If it is given, `means` has one entry for each class, and in each run every agent
            draws its class uniformly.
        rates: The chance that a sample arrives at a step: one number, or one for each agent.
    """
    sigma, means = _sigma(sigma), checks.numbers("means", means)
    offset = (find_offsets if means.ndim == 2 else find_offset)(means, sigma.min())
    fields = classes_of(means, n_agents, MEANS, offset)
    population = _checked(Gaussian(sigma=sigma, offset=offset, rates=_rates(rates), **fields))
    population.check(1, sigma.min())
    return population


def bernoulli(
    means: npt.ArrayLike, *, n_agents: int | None = None, rates: npt.ArrayLike | None = None
) -> Population:
    """A population whose samples are 0 or 1. Give an algorithm σ = 0.5 for it.

    `means`, `n_agents` and `rates` are as for `gaussian`.
    """
    fields = classes_of(means, n_agents, checks.BERNOULLI_MEANS)
    return _checked(Bernoulli(rates=_rates(rates), **fields))


def linear(
    coefficients: npt.ArrayLike,
    sigma: npt.ArrayLike,
    *,
    n_agents: int | None = None,
    rates: npt.ArrayLike | None = None,
) -> Population:
    """Standard Gaussian features x, and responses x·θ plus Gaussian noise, for `regression`.

    `coefficients` holds a vector θ for each agent or class, as `means` does in `gaussian`.
    `sigma`, `n_agents` and `rates` are as they are there.
    """
    coefficients = checks.numbers("coefficients", coefficients)
    checks.expect_shape("coefficients", coefficients, (None, None), "[agent or class, feature]")
    fields, sigma = classes_of(coefficients, n_agents, MEANS), _sigma(sigma)
    population = _checked(Linear(sigma=sigma, rates=_rates(rates), has_features=True, **fields))
    population.check(1, sigma.min())
    return population


def checked_population(population: Population) -> Population:
    """Check an argument, and bring one built under the other x64 setting to this one."""
    example = "a result of gaussian, bernoulli, linear, from_samples or population"
    checks.expect_type("population", population, Population, example)
    return in_default_precision("population", population)
