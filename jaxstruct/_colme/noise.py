"""Estimates σ from the agents' samples so far, in a way that no one agent can spoil.

An agent's variance is (its sum of squares + 50 × the pooled variance) / (n − 1 + 50). An agent that
is far noisier than the median one stays out of the pool, keeps its own variance, and is not
listened to by quieter agents. So one wild sample neither widens the others' radii nor enters their
estimates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._colme.local import of_agents, root
from jaxstruct._core import materialize

_POOLED_WEIGHT = 50  # the samples that the pooled variance counts as, in an agent's own
_FAR_NOISIER = 9  # times the variance
_FEW_DEGREES = 10  # of freedom in all, below which an estimate of σ may be far too low


class Noise(NamedTuple):
    """The agents' σ. The other fields are None if it was given."""

    sigma: Array  # one number, or [agent]; for vectors, that of the noisiest coordinate
    is_known: Array | None = None  # whether there are samples enough to estimate it
    variances: Array | None = None  # [coordinate, agent]
    tolerated: Array | None = None  # [coordinate, agent] the largest variance of a peer

    def of(self, agents: Array) -> "Noise":
        """Return the noise as far as the radii of these agents need it."""
        return Noise(of_agents(self.sigma, agents), self.is_known)

    def if_known(self, width: Array) -> Array:
        """Return a radius or a σ, or infinity until σ can be estimated."""
        return width if self.is_known is None else jnp.where(self.is_known, width, jnp.inf)

    def listens(self, agents: Array, peers: Array) -> Array | None:
        """Return whether each agent uses that peer's reply, or None if all do."""
        if self.is_known is None or self.variances is None or self.tolerated is None:
            return None
        is_quiet = of_agents(self.variances, peers) <= of_agents(self.tolerated, agents)
        return self.is_known & is_quiet.all(0)


def estimated_noise(squares: Array, freedom: Array, is_judged: ArrayLike = True) -> Noise:
    """Estimate σ from [agent] or [coordinate, agent] sums of squares, and [agent] freedom.

    Nobody listens to an agent unless it `is_judged`.
    """
    variances, pooled = jax.vmap(_variances, (0, None))(jnp.atleast_2d(squares), freedom)
    variances = materialize(variances)
    return Noise(
        sigma=root(variances.max(0)),
        is_known=freedom.sum() >= _FEW_DEGREES,
        variances=jnp.where(is_judged, variances, jnp.inf),
        tolerated=_FAR_NOISIER * jnp.maximum(variances, pooled[:, None]),
    )


def _variances(squares: Array, freedom: Array) -> tuple[Array, Array]:
    """Return each agent's variance, and the pooled one."""

    def moderated(common: Array) -> Array:
        return (squares + _POOLED_WEIGHT * common) / (freedom + _POOLED_WEIGHT)

    own = squares / jnp.maximum(freedom, 1)
    typical = _typical(lax.stop_gradient(own))
    is_pooled = moderated(typical) <= _FAR_NOISIER * typical
    pooled = squares.sum(where=is_pooled) / jnp.maximum(freedom.sum(where=is_pooled), 1)
    return jnp.where(is_pooled, moderated(pooled), own), pooled


def _typical(variances: Array) -> Array:
    """Return the median of the positive variances, or 0 unless there are at least two.

    Those of 0 are left out, or rare events would make every agent that saw one an outlier. A sort
    would cost more than the rest of a step, so the median's logarithm is found to 1/512 of their
    range, by three rounds of counting.
    """
    is_positive = (variances > 0) & (variances < jnp.inf)
    logs = materialize(jnp.where(is_positive, jnp.log(variances), jnp.inf))
    count = is_positive.sum()
    low = logs.min()
    width = logs.max(where=is_positive, initial=-jnp.inf) - low
    for _ in range(3):
        width /= 8
        cuts = low + width * jnp.arange(1, 8)
        is_below_median = 2 * (logs <= cuts[:, None]).sum(1) < count
        low = materialize(low + width * is_below_median.sum())
    return jnp.where(count > 1, jnp.exp(low + width / 2), 0)
