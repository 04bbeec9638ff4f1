"""What each agent knows from its own samples. The agent is the last axis of every array."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import Compensated, floats, materialize, rows


class Local(NamedTuple):
    """Running statistics. Those of vectors have a leading axis of coordinates."""

    counts: Array  # [agent], or one number if no sample can be missing
    running: Compensated  # the means
    variances: Array | None  # the mean squared deviations, if they are needed

    @staticmethod
    def blank(shape: tuple[int, ...], has_gaps: bool) -> "Local":
        counts = jnp.zeros(shape[-1:] if has_gaps else (), jnp.int32)
        return Local(counts, Compensated.zeros(shape), jnp.zeros(shape))

    @property
    def n_agents(self) -> int:
        return self.means.shape[-1]

    @property
    def width(self) -> int:
        """The numbers in one sample."""
        return self.means.size // self.n_agents

    @property
    def means(self) -> Array:
        """The local means, which are 0 before an agent's first sample."""
        return self.running.high

    @property
    def squares(self) -> Array:
        assert self.variances is not None
        return self.variances * self.counts

    @property
    def freedom(self) -> Array:
        """[agent] the degrees of freedom of `squares`."""
        return floats(jnp.broadcast_to(jnp.maximum(self.counts - 1, 0), (self.n_agents,)))

    def plus(self, samples: Array) -> "Local":
        """Add one sample for each agent, or NaN for none."""
        change = samples - self.running.high - self.running.low
        arrived = have_arrived(samples) if self.counts.ndim else True
        change = jnp.where(arrived, change, 0)
        counts = self.counts + arrived
        n = jnp.maximum(counts, 1)
        variances = self.variances
        if variances is not None:  # a running mean too, since a float32 sum would stop growing
            variances += (change**2 * (1 - 1 / n) - arrived * variances) / n
        return Local(counts, materialize(self.running.plus(change / n)), variances)


def have_arrived(samples: Array) -> Array:
    """[agent] whether there is a sample. A vector with any NaN is none."""
    return ~jnp.isnan(jnp.atleast_2d(samples)).any(0)


def root(squares: Array) -> Array:
    """A square root whose derivative at 0 is finite."""
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def of_agents(values: Array, agents: Array) -> Array:
    """Look agents up on the last axis. One number stands for all agents."""
    if values.ndim > 1:
        return jax.vmap(of_agents, (0, None))(values, agents)
    return rows.take(values, agents) if values.ndim else values
