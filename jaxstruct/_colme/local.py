"""What each agent knows from its own samples. The agent is the last axis of every array."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import Compensated, floats, materialize, rows


class Window(NamedTuple):
    """What is needed to forget samples after a fixed number of steps."""

    samples: Array  # [window, ..., agent] those of the last steps, as a ring; NaN for none
    block: "Local"  # the statistics since the ring was last begun
    time: Array  # the number of steps taken


class Local(NamedTuple):
    """Running statistics. Those of vectors have a leading axis of coordinates."""

    counts: Array  # [agent], or one number if no sample can be missing
    running: Compensated  # the means
    variances: Array | None  # the mean squared deviations, if they are needed
    window: Window | None = None  # if so, the statistics are those of the samples in it

    @staticmethod
    def blank(shape: tuple[int, ...], has_gaps: bool, window: int | None = None) -> "Local":
        if window is not None:
            empty = Local.blank(shape, has_gaps=True)
            ring = jnp.full((window, *shape), jnp.nan, empty.means.dtype)
            return empty._replace(window=Window(ring, empty, jnp.int32(0)))
        counts = jnp.zeros(shape[-1:] if has_gaps else (), jnp.int32)
        return Local(counts, Compensated.zeros(shape), jnp.zeros(shape))

    def without_variances(self) -> "Local":
        window = self.window and self.window._replace(block=self.window.block.without_variances())
        return self._replace(variances=None, window=window)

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
        """Add one sample for each agent, or NaN for none, and drop any that leave the window."""
        if self.window is None:
            return self._with(samples)
        ring, block, time = self.window
        slot = time % len(ring)
        local = self._without(materialize(rows.at(ring, slot)))._with(samples)
        block = block._with(samples)
        # Subtracting leaves rounding errors behind. So whenever the block holds just the window's
        # samples, its statistics take over, and no error outlives two windows.
        is_full = slot == len(ring) - 1
        local = jax.tree.map(lambda exact, own: jnp.where(is_full, exact, own), block, local)
        block = jax.tree.map(lambda x: jnp.where(is_full, 0, x), block)
        return local._replace(window=Window(rows.updated(ring, slot, samples), block, time + 1))

    def _with(self, samples: Array) -> "Local":
        change = samples - self.running.high - self.running.low
        arrived = have_arrived(samples) if self.counts.ndim else True
        change = jnp.where(arrived, change, 0)
        counts = self.counts + arrived
        n = jnp.maximum(counts, 1)
        variances = self.variances
        if variances is not None:  # a running mean too, since a float32 sum would stop growing
            variances += (change**2 * (1 - 1 / n) - arrived * variances) / n
        return Local(counts, materialize(self.running.plus(change / n)), variances)

    def _without(self, samples: Array) -> "Local":
        """Undo `_with`."""
        leaves = have_arrived(samples)
        change = jnp.where(leaves, samples - self.running.high - self.running.low, 0)
        counts = self.counts - leaves
        n = jnp.maximum(counts, 1)
        variances = self.variances
        if variances is not None:
            variances = jnp.maximum(
                variances + (leaves * variances - change**2 * (1 + 1 / n)) / n, 0
            )
        rest = Local(counts, self.running.plus(-change / n), variances)
        return jax.tree.map(lambda x: jnp.where(counts > 0, x, 0), rest)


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
