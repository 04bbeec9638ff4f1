"""Populations made of a user's own samples."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from jaxstruct._colme import limits, sample_checks
from jaxstruct._colme.local import have_arrived
from jaxstruct._colme.simulation.populations import Classes, Population, classes_of
from jaxstruct._core import checks, floats, static
from jaxstruct._core.offsets import less

_HELD_OUT = 0.2


class Recorded(Population):
    """Replays its samples, so that every run is the same."""

    samples: Array
    has_gaps: bool = static(False)

    @property
    def is_ragged(self) -> bool:
        return self.has_gaps

    def values(self, key: Array, means: Array | None, time: Array) -> Array:
        return self.samples[time]

    def check(self, horizon: int, sigma: Array) -> None:
        if horizon > len(self.samples):
            raise checks.InputError(
                f"the horizon is {horizon:,}, past the {len(self.samples):,} recorded steps"
            )
        self._check_size(horizon, sigma)

    def _check_size(self, horizon: int, sigma: Array) -> None:
        if not (checks.is_traced(self.samples, sigma) or self.has_features):
            used = np.asarray(self.samples)[:horizon]
            scale = np.asarray(sigma) if sigma > 0 else sample_checks.own_range(used)
            sample_checks.refuse_unresolvable(used, scale)

    def spread(self) -> np.ndarray:
        return sample_checks.own_range(np.asarray(self.samples))

    def present(self) -> Array:
        """[time, agent] whether there is a sample."""
        return jax.vmap(lambda row: have_arrived(row.T))(self.samples)

    def means_where(self, chosen: Array) -> Array:
        """Return each agent's mean over the samples of a [time, agent] mask; NaN if it has none."""
        return self.samples.T.mean(-1, where=chosen.T).T

    def moments(self) -> tuple[Array, Array]:
        """Return each agent's sum of squared deviations, on the last axis, and its freedom."""
        present = self.present()
        squares = ((self.samples - self.means_where(present)) ** 2).T.sum(-1, where=present.T)
        return squares, jnp.maximum(present.sum(0) - 1, 0)


class Resampled(Recorded):
    """Draws each agent's samples with replacement. They fill the first `counts` of its rows."""

    counts: Array

    def values(self, key: Array, means: Array | None, time: Array) -> Array:
        rows = self.words(key, time) % jnp.maximum(self.counts, 1).astype(jnp.uint32)
        return self.samples[rows, jnp.arange(self.n_agents)]

    def check(self, horizon: int, sigma: Array) -> None:
        self._check_size(len(self.samples), sigma)


class HeldOut(Recorded):
    """Hides a random fifth of the samples in each run, and scores the estimates on them."""

    def values(self, key: Array, means: Array | None, time: Array) -> Array:
        return jnp.where(self.arrivals(key, time, _HELD_OUT), jnp.nan, self.samples[time].T).T

    def held_out_error(self, key: Array, estimates: Array) -> Array:
        """Return the mean squared error of the agents with both hidden and visible samples.

        The sum is divided by their expected number, since a run on a small table may have none.
        """
        times, present = jnp.arange(len(self.samples)), self.present()
        hidden = jax.vmap(lambda time: self.arrivals(key, time, _HELD_OUT))(times) & present
        squares = ((estimates - self.means_where(hidden)) ** 2).reshape(self.n_agents, -1).sum(1)
        counts = present.sum(0)
        expected = (1 - _HELD_OUT**counts - (1 - _HELD_OUT) ** counts).sum(where=counts > 1)
        return squares.sum(where=hidden.any(0) & (present & ~hidden).any(0)) / expected


def resampled(recorded: Recorded) -> Recorded:
    """Return the bootstrap of a recording. Its samples are moved to have any true means."""
    if isinstance(recorded, Resampled):
        return recorded
    present, fields = recorded.present(), dict(vars(recorded))
    samples, counts, own = recorded.samples, present.sum(0), recorded.means_where(present)
    if recorded.has_features:
        if recorded.levels is None:
            raise checks.InputError("to resample a regression, give its true coefficients as means")
    elif recorded.levels is not None:
        samples += recorded.levels[recorded.labels] - own
    elif checks.is_traced(counts) or counts.all():
        fields |= classes_of(own, None, checks.MEANS)
    else:
        raise checks.InputError(f"agent {counts.argmin()} has no sample to draw from")
    order = jnp.argsort(~present, axis=0, stable=True)
    fields["samples"] = samples[order, jnp.arange(recorded.n_agents)]
    fields["rates"] = floats(counts / len(samples)) if recorded.has_gaps else None
    return Resampled(counts=counts, **fields)


def held_out(population: Population) -> HeldOut:
    if type(population) is not Recorded or population.has_features:
        raise checks.InputError(
            "held_out_error is for from_samples, with neither resample nor features"
        )
    if not checks.is_traced(counts := population.present().sum(0)) and counts.max() < 2:
        raise checks.InputError("held_out_error needs an agent with at least two samples")
    return HeldOut(**vars(dataclasses.replace(population, has_gaps=True)))


def from_samples(
    samples: npt.ArrayLike,
    *,
    means: npt.ArrayLike | None = None,
    features: npt.ArrayLike | None = None,
    resample: bool = False,
) -> Population:
    """A population that replays your own samples.

    Every run is the same, unless they are resampled. `expected`, `sensitivity` and `tune` resample
    by themselves.

    Args:
        samples: `[time, agent]` or `[time, agent, d]`. NaN, or a masked entry, is no sample.
        means: The agents' true means or coefficients. Without them a run has estimates, but no
            errors or precision.
        features: `[time, agent, d]`, for `regression`; the samples are then the responses.
        resample: In each run, draw each agent's samples from its own with replacement, so that
            runs differ. The true means are then by default those of the agents' own samples.
    """
    table = sample_checks.joined(samples, features)
    if table.ndim != 3 or (features is not None and np.ndim(samples) != 2):
        checks.expect_shape(
            "samples", table if features is None else table[..., 0], (None, None), "[time, agent]"
        )
    checks.whole_number("the number of steps in samples", len(table), 1, limits.SAMPLES)
    checks.within_limit("the number of samples", table.size, limits.SAMPLES)
    size = checks.whole_number("the number of agents", table.shape[1], 1, limits.AGENTS)
    has_features, is_traced = features is not None, checks.is_traced(table)
    shape = [sample_checks.checked_dimension(x - has_features) for x in table.shape[2:]]
    if not is_traced:
        sample_checks.refuse_infinite(np.asarray(table))
    offset = None if has_features else sample_checks.offset_of(table)
    fields = Classes(levels=None, labels=None, n_agents=size, dimension=next(iter(shape), None))
    if means is not None:
        checks.expect_shape(
            "means",
            checks.numbers("means", means),
            (size, *shape),
            "[agent, d]" if shape else "[agent]",
        )
        fields = classes_of(means, None, checks.MEANS, offset)
    recorded = Recorded(
        samples=less(offset, table),
        offset=offset,
        has_features=has_features,
        has_gaps=is_traced or bool(np.isnan(table).any()),
        **fields,
    )
    return resampled(recorded) if resample else recorded
