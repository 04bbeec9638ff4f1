"""Empirical Bayes for many means, with a prior that is a mixture of Gaussians."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._colme.local import Local, moderated_variances, root
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._core import floats, materialize, rows, schedule, static

_ROUNDS = 200  # of EM
_GROWTH = 1.125  # of the samples, after which the priors are fitted afresh


class Means(NamedTuple):
    """The local means of one coordinate."""

    values: Array
    variances: Array
    has_samples: Array


class Prior(NamedTuple):
    """A mixture of k Gaussians, as [k, 1] arrays."""

    share: Array
    centre: Array
    spread: Array  # the variances


class Fit(NamedTuple):
    """Several priors, for means less `origin` and divided by `unit`."""

    origin: Array
    unit: Array
    priors: list[Prior]

    def scaled(self, means: Means) -> Means:
        least = (8 * jnp.finfo(self.unit.dtype).eps) ** 2
        values = jnp.where(means.has_samples, (means.values - self.origin) / self.unit, 0)
        variances = jnp.where(means.has_samples, means.variances / self.unit**2, 1)
        return Means(values, jnp.maximum(variances, least), means.has_samples)


def _memberships(prior: Prior, means: Means) -> tuple[Array, Array]:
    """Return [k, agent] the chance of each component given the mean, and the log-likelihood."""
    precision = 1 / (prior.spread + means.variances)
    exponent = jnp.log(prior.share) - precision * (means.values - prior.centre) ** 2 / 2
    top = rows.largest(exponent.T)
    joint = materialize(jnp.exp(exponent - top) * jnp.sqrt(precision))
    evidence = rows.total(joint, 0)
    floor = 1e8 * jnp.finfo(joint.dtype).tiny  # so that no component is ever empty
    likelihood = (jnp.log(evidence) + top).sum(where=means.has_samples)
    return jnp.where(means.has_samples, joint / evidence, 0) + floor, likelihood


def _improved(prior: Prior, means: Means, member: Array) -> Prior:
    """Return the prior after one round of EM, with a fixed-point step for the variances."""
    precision = 1 / (prior.spread + means.variances)

    def mean(values: Array, weights: Array) -> Array:
        return (weights * values).sum(1, keepdims=True) / weights.sum(1, keepdims=True)

    centre = mean(means.values, member * precision)
    spread = mean((means.values - centre) ** 2 - means.variances, member * precision**2)
    share = member.sum(1, keepdims=True) / jnp.maximum(means.has_samples.sum(), 1)
    return Prior(floats(share), centre, jnp.maximum(spread, 0))


def first_fit(means: Means, sizes: tuple[int, ...]) -> Fit:
    """Start a prior of each size from the quantiles of the means."""
    known = jnp.where(means.has_samples, means.values, jnp.nan)
    origin, variance = jnp.nan_to_num(jnp.nanmedian(known)), jnp.nan_to_num(jnp.nanvar(known))
    unit = root(variance + jnp.where(means.has_samples, means.variances, 0).mean())
    unit = jnp.where(unit > 0, unit, 1)

    def prior(k: int) -> Prior:
        centre = jnp.nan_to_num(jnp.nanquantile(known, (jnp.arange(k) + 0.5) / k) - origin)
        ones = jnp.ones((k, 1))
        return Prior(ones / k, centre[:, None] / unit, ones * variance / (unit * k) ** 2)

    return Fit(origin, unit, list(map(prior, sizes)))


def refined(fit: Fit, means: Means, rounds: int) -> Fit:
    scaled = materialize(fit.scaled(means))

    def one_round(_: Array, priors: list[Prior]) -> list[Prior]:
        return [_improved(x, scaled, _memberships(x, scaled)[0]) for x in priors]

    return fit._replace(priors=lax.fori_loop(0, rounds, one_round, fit.priors))


def fitted(means: Means, sizes: tuple[int, ...]) -> Fit:
    """Make all but the last round of EM, whose first half `posterior` is."""
    return refined(first_fit(means, sizes), means, _ROUNDS - 1)


def posterior(fit: Fit, means: Means) -> tuple[Array, Array]:
    """Return each agent's posterior mean and variance.

    The priors are averaged with weights exp(−BIC / 2). The variance allows for the error in each
    component's centre, and takes its spread to be one standard error above the estimate.
    """
    scaled, is_known = fit.scaled(means), means.has_samples
    agents, scores, parts = jnp.maximum(is_known.sum(), 1), [], []
    for prior in fit.priors:
        member, likelihood = _memberships(prior, scaled)
        scores.append(likelihood - (3 * len(member) - 1) * jnp.log(floats(agents)) / 2)
        precision = 1 / (prior.spread + scaled.variances)
        pull = jnp.where(is_known, scaled.variances * precision, 1)
        spread = prior.spread + jnp.sqrt(2 / (member * precision**2).sum(1, keepdims=True))
        variance = 1 / (1 / spread + is_known / scaled.variances)
        variance += pull**2 / (member * precision).sum(1, keepdims=True)
        variance = jnp.where(
            is_known, jnp.minimum(variance, scaled.variances), jnp.minimum(variance, 4)
        )
        parts.append(
            (
                jnp.where(is_known, member, prior.share),
                pull * (prior.centre - scaled.values),
                variance,
            )
        )
    weights = jax.nn.softmax(jnp.stack(scores))
    chances = jnp.vstack([weight * part[0] for weight, part in zip(weights, parts, strict=True)])
    shifts, variances = (jnp.vstack([part[index] for part in parts]) for index in (1, 2))
    shift = (chances * shifts).sum(0)
    variance = (chances * (variances + (shifts - shift) ** 2)).sum(0)
    start = jnp.where(is_known, means.values, jnp.where(is_known.any(), fit.origin, jnp.nan))
    return start + fit.unit * shift, fit.unit**2 * variance


class _Memory(NamedTuple):
    fits: Fit  # with a leading axis of coordinates
    samples: Array  # in all, when the priors were last fitted afresh
    agents: Array  # that had a sample then


class Shrinkage(Algorithm):
    """Averages the posterior means under priors with each of `sizes` components."""

    sizes: tuple[int, ...] = static((1,))

    has_prior: ClassVar[bool] = True

    def _means(self, local: Local) -> Means:
        variances = (
            moderated_variances(local.squares, local.freedom)
            if self.sigma is None
            else self.sigma**2
        )
        values = jnp.atleast_2d(local.means)
        rest = variances / jnp.maximum(local.counts, 1), local.counts > 0
        return Means(values, *(jnp.broadcast_to(x, values.shape) for x in rest))

    def start(self, local: Local, means: Array | None) -> _Memory:
        form = jax.eval_shape(jax.vmap(lambda x: first_fit(x, self.sizes)), self._means(local))
        return _Memory(
            jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), form), floats(0), jnp.int32(0)
        )

    def update(
        self, key: Array, memory: _Memory, local: Local, samples: Array
    ) -> tuple[Any, Array]:
        means = self._means(local)
        total, agents = floats(local.counts).sum(), means.has_samples[0].sum(dtype=jnp.int32)
        is_due = (total >= _GROWTH * memory.samples) | (agents != memory.agents)

        memory = memory._replace(fits=jax.vmap(refined, (0, 0, None))(memory.fits, means, 1))

        def afresh() -> _Memory:
            new = _Memory(lax.map(lambda x: fitted(x, self.sizes), means), total, agents)
            return jax.tree.map(lambda x, y: jnp.where(is_due, x, y), new, memory)

        # Vectorised runs skip the branch only if its test is the same for all.
        wanted = schedule.any_run(is_due)
        memory = lax.cond(wanted, afresh, lambda: memory)
        return memory, jax.vmap(posterior)(memory.fits, means)[0].reshape(local.means.shape)

    def messages(self, memory: Any, time: Array, n_agents: int) -> Array:
        return floats(time) * (n_agents - 1)
