"""Runs any variant on a whole log, and gives its estimates with intervals."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._colme import limits
from jaxstruct._colme.algorithms.catalog import VARIANTS
from jaxstruct._colme.algorithms.colme import ColME
from jaxstruct._colme.estimation import shrinkage
from jaxstruct._colme.estimation.logs import Log, Moments
from jaxstruct._colme.local import POOLED_WEIGHT
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.sample_checks import warn_if_contradicted
from jaxstruct._colme.simulation import online
from jaxstruct._colme.simulation.state import State, advance
from jaxstruct._core import InputError, checks, names
from jaxstruct._runtime.status import raise_for


class Estimates(NamedTuple):
    values: np.ndarray
    messages: float  # that an agent received, on average
    errors: np.ndarray | None = None  # the posterior standard deviations, if there is a prior
    state: State | None = None  # the last, of ColME or one of its versions


class Method(NamedTuple):
    """An algorithm, and the σ that it is given, in double precision; None has it estimated."""

    name: str
    algorithm: Algorithm
    sigma: Any

    def sigmas(self, moments: Moments) -> Any:
        return moments.sigmas() if self.sigma is None else self.sigma

    def check_sigma(self, log: Log, moments: Moments) -> None:
        warn_if_contradicted(self.algorithm, moments.squares, moments.freedom, log.agents)

    def run(self, log: Log, moments: Moments, room: int = 0) -> Estimates:
        """Estimate every agent's mean. Logs with equal `room` for steps share one program."""
        if type(self.algorithm) is Algorithm:
            return Estimates(moments.means, 0.0)
        if isinstance(self.algorithm, shrinkage.Shrinkage):
            return _shrunk(moments, self.sigmas(moments), self.algorithm.sizes)
        size, steps = len(log.agents), int(moments.counts.max())
        algorithm = dataclasses.replace(
            self.algorithm, sigma=checks.SIGMA.check(self.sigmas(moments))
        )
        if isinstance(algorithm, ColME):
            algorithm.sized(size, None)
            checks.within_limit(
                "steps × agents²", steps * size**2, limits.COMPARISONS, "; use mixture"
            )
        start = online.centred(online.init(algorithm, size), log.table(max(steps, room)))
        state = online.restored(_replayed(*start, steps))
        raise_for(state.status)
        return Estimates(np.asarray(state.estimates, float), float(state.messages), state=state)

    def messages(self, log: Log, moments: Moments) -> float:
        return (
            len(log.agents) - 1.0 if self.algorithm.has_prior else self.run(log, moments).messages
        )

    def interval(self, found: Estimates, moments: Moments, confidence: float) -> tuple[Any, Any]:
        """Return the posterior interval, or else the local mean's, stretched to the estimate."""
        from scipy.special import stdtrit

        freedom = np.minimum(moments.freedom + POOLED_WEIGHT, moments.freedom.sum())
        factor = stdtrit(freedom if self.sigma is None else np.inf, (1 + confidence) / 2)
        if found.errors is not None:
            return found.values - factor * found.errors, found.values + factor * found.errors
        margin = factor * self.sigmas(moments) / np.sqrt(moments.counts.clip(1))
        return np.minimum(moments.means - margin, found.values), np.maximum(
            moments.means + margin, found.values
        )


def method_of(method: Any, sigma: Any, **options: Any) -> Method:
    """Build a variant by name, with those of the options that it takes, or accept a built one."""
    if isinstance(method, str):
        name = names.look_up("method", method, VARIANTS)
        algorithm = names.call(VARIANTS[name], sigma=sigma, **options)
    else:
        example = 'a name such as "mixture", or an algorithm'
        name, algorithm = "your algorithm", checks.expect_type("method", method, Algorithm, example)
        if sigma is not None:
            algorithm = dataclasses.replace(algorithm, sigma=checks.SIGMA.check(sigma))
        elif algorithm.sigma is not None and type(algorithm) is not Algorithm:
            sigma = np.asarray(algorithm.sigma, float)
    if algorithm.needs_means():
        raise InputError("the oracle must be told the true means, which a table lacks")
    if algorithm.takes_features:
        raise InputError("a table has no features; run a regression with replay")
    return Method(name, algorithm, sigma)


@jax.jit
def _replayed(state: State, table: Array, steps: int) -> State:
    return jax.lax.fori_loop(0, steps, lambda time, state: advance(state, table[time]), state)


@functools.partial(jax.jit, static_argnums=1)
def _posterior(means: shrinkage.Means, sizes: tuple[int, ...]) -> tuple[Array, Array]:
    return shrinkage.posterior(shrinkage.fitted(means, sizes), means)


def _shrunk(moments: Moments, sigmas: Any, sizes: tuple[int, ...]) -> Estimates:
    means = np.nan_to_num(moments.means), sigmas**2 / moments.counts.clip(1), moments.counts > 0
    with jax.enable_x64():  # real means may lie any number of standard errors apart
        values, variances = map(
            np.asarray, _posterior(shrinkage.Means(*map(jnp.asarray, means)), sizes)
        )
    return Estimates(values, len(values) - 1.0, np.sqrt(variances))
