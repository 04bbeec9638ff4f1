"""Populations: the agents' true means, and where their samples come from."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme import limits
from jaxstruct._core import PyTree, checks, random, static
from jaxstruct._core.checks import MEANS, SIGMA
from jaxstruct._core.offsets import Offset, find_offset, less

_SAMPLES_FOR_OFFSET = 100_000


class Population(PyTree):
    """Agents and their sample streams.

    Attributes:
        levels: [class] the distinct means, or None if they are unknown.
        labels: [agent] each agent's class, or None if every run draws them.
        n_agents: Static.
        offset: If the samples lie far from 0, what was taken from them and from `levels`.
    """

    levels: Array | None
    labels: Array | None
    n_agents: int = static(0)
    offset: Offset | None = None

    def draw_labels(self, key: Array) -> Array | None:
        if self.levels is None or self.labels is not None:
            return self.labels
        return (random.bits(key, jnp.arange(self.n_agents), 0)[0] % self.levels.size).astype(
            jnp.int32
        )

    def sample(self, key: Array, means: Any, time: Array) -> Array:
        """[agent] the samples of step `time`, counted from 0."""
        raise NotImplementedError

    def is_valid(self) -> ArrayLike:
        return self.levels is None or MEANS.holds(self.levels).all()

    def check(self, horizon: int, sigma: Array) -> None:
        """Refuse samples that are too few for `horizon`, or too large to resolve `sigma`."""


def _words(key: Array, time: Array, n_agents: int) -> Array:
    return random.bits(key, time, jnp.arange(n_agents))[0]


class Gaussian(Population):
    sigma: Array

    def sample(self, key: Array, means: Array, time: Array) -> Array:
        return means + random.normal(_words(key, time, self.n_agents), self.sigma)

    def is_valid(self) -> ArrayLike:
        assert self.levels is not None
        return SIGMA.holds(self.sigma) & resolvable(self.levels, self.sigma).all()

    def check(self, horizon: int, sigma: Array) -> None:
        if not checks.is_traced(self.levels, sigma):
            refuse_unresolvable(np.asarray(self.levels), np.asarray(sigma))


class Bernoulli(Population):
    def sample(self, key: Array, means: Array, time: Array) -> Array:
        return random.bernoulli(_words(key, time, self.n_agents), means)

    def is_valid(self) -> ArrayLike:
        return checks.BERNOULLI_MEANS.holds(self.levels).all()


class Recorded(Population):
    samples: Array

    def sample(self, key: Array, means: Any, time: Array) -> Array:
        return self.samples[time]

    def check(self, horizon: int, sigma: Array) -> None:
        if horizon > len(self.samples):
            raise checks.InputError(
                f"the horizon is {horizon:,}, past the {len(self.samples):,} recorded steps"
            )
        if not checks.is_traced(self.samples, sigma):
            used = np.asarray(self.samples)[:horizon]
            # The baselines assume no sigma, so the samples' own spread stands in for it.
            refuse_unresolvable(
                used, np.asarray(sigma if sigma > 0 else np.ptp(used, axis=0).max())
            )


def resolvable(values: Any, sigma: Any) -> Any:
    """Whether values are finite, and their rounding is below a thousandth of σ."""
    rounding = float(jnp.finfo(jnp.result_type(float)).eps) * abs(values)
    return (rounding <= 1e-3 * sigma) | ((sigma == 0) & (rounding < np.inf))


def refuse_unresolvable(values: np.ndarray, sigma: np.ndarray) -> None:
    if not resolvable(largest := abs(values).max(), sigma):
        dtype = jnp.result_type(float)
        advice = "; enable x64 (JAX_ENABLE_X64=1)" if dtype == jnp.float32 else ""
        raise checks.InputError(
            f"a spread of {largest:.3g} is too large for {dtype} to resolve sigma = {sigma:.3g}"
            + advice
        )


def refuse_missing(samples: np.ndarray, first_step: int = 1) -> None:
    """Name the first entry of [time, agent] samples that is not a finite number."""
    bad = ~(abs(samples) <= np.finfo(jnp.result_type(float)).max)
    if bad.any():
        row, agent = checks.first(bad)
        raise checks.InputError(
            f"the sample of agent {agent} at step {first_step + row} is {samples[row, agent]} "
            "(agents count from 0, steps from 1)"
        )


def _classes(
    means: Any, n_agents: int | None, domain: checks.Domain, offset: Offset | None = None
) -> dict:
    means = checks.vector("means", means, "means", limits.AGENTS)
    size = means.size if n_agents is None else n_agents
    size = checks.whole_number("n_agents", size, 1, limits.AGENTS)
    if offset is not None:
        means = (
            means - offset.high if checks.is_traced(means) else means.astype(float) - offset.exact()
        )
    levels, labels = domain.check(means), np.arange(means.size)
    if n_agents is not None:
        return {"levels": levels, "labels": None, "n_agents": size}
    if not checks.is_traced(means):
        distinct, labels = np.unique(means, return_inverse=True)
        levels = checks.floats(distinct)
    return {"levels": levels, "labels": jnp.asarray(labels, jnp.int32), "n_agents": size}


def gaussian(means: Any, sigma: ArrayLike, *, n_agents: int | None = None) -> Population:
    """Gaussian samples with standard deviation `sigma`.

    `means` has one entry per agent. With `n_agents` it has one per class, and in each run every
    agent draws its class uniformly.
    """
    sigma = SIGMA.scalar(sigma)
    offset = find_offset(checks.numbers("means", means), sigma)
    population = Gaussian(sigma=sigma, offset=offset, **_classes(means, n_agents, MEANS, offset))
    population.check(1, population.sigma)
    return population


def bernoulli(means: Any, *, n_agents: int | None = None) -> Population:
    """Samples that are 0 or 1, for which σ is 0.5. The arguments are as in `gaussian`."""
    return Bernoulli(**_classes(means, n_agents, checks.BERNOULLI_MEANS))


def from_samples(samples: Any, *, means: Any = None) -> Population:
    """Replay a [time, agent] array. Errors and precision need the agents' true `means`."""
    table = checks.numbers("samples", samples)
    checks.expect_shape("samples", table, (None, None), "[time, agent]")
    checks.whole_number("the number of steps in samples", len(table), 1, limits.SAMPLES)
    checks.within_limit("the number of samples", table.size, limits.SAMPLES)
    size = checks.whole_number("the number of agents", table.shape[1], 1, limits.AGENTS)
    if not checks.is_traced(table):
        refuse_missing(table)
    offset = find_offset(table[: 1 + _SAMPLES_FOR_OFFSET // size])
    classes: dict = {"levels": None, "labels": None, "n_agents": size}
    if means is not None:
        checks.expect_shape("means", checks.numbers("means", means), (size,), "[agent]")
        classes = _classes(means, None, MEANS, offset)
    return Recorded(samples=less(offset, table), offset=offset, **classes)


def checked_population(population: Any) -> Population:
    """Check an argument, and bring one built under the other x64 setting to this one."""
    example = "a result of gaussian, bernoulli or from_samples"
    checks.expect_type("population", population, Population, example)
    return in_default_precision(population)


def in_default_precision(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: checks.floats(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )
