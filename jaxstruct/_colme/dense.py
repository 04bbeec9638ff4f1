"""ColME, Algorithm 9 of Asadi (2022): every agent may query every other."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxstruct._colme import limits
from jaxstruct._colme.protocol import Algorithm, PeerCounts, class_width, same_class
from jaxstruct._colme.strategies import Strategy
from jaxstruct._colme.view import EXPONENT, View, optimistic_class, soft_class
from jaxstruct._colme.weightings import Weighting, estimate, overlap_power
from jaxstruct._core import checks, rows, static
from jaxstruct._core.fusion import fold_rows


class Memory(NamedTuple):
    view: View
    told: Array | None  # the oracle's [peer, agent] true classes

    def members(self) -> Array:
        return optimistic_class(self.view) if self.told is None else self.told


class Dense(Algorithm):
    scales: ClassVar[dict[str, str]] = {"alpha": "non_negative"}

    alpha: Array | None = None
    temperature: Array | None = None
    strategy: Strategy = static(None)
    weighting: Weighting = static(None)
    oracle: bool = static(False)

    def sized(self, n_agents: int) -> Algorithm:
        advice = "; use the graph versions, b-colme or c-colme"
        checks.within_limit("the number of agents", n_agents, limits.DENSE_AGENTS, advice)
        return self

    def is_valid(self) -> Array:
        valid = super().is_valid()
        for domain, value in ((EXPONENT, self.alpha), (checks.TEMPERATURE, self.temperature)):
            valid &= value is None or domain.holds(value)
        return valid

    def needs_means(self) -> bool:
        return self.oracle

    def start(self, n_agents: int, means: Array | None) -> Memory:
        blank = jnp.zeros((n_agents, n_agents))
        view = View(
            means=blank,
            counts=blank,
            radii=blank + jnp.inf,
            own_mean=blank[0],
            own_radius=checks.floats(jnp.inf),
            eta=self.eta,
            last=jnp.arange(n_agents, dtype=jnp.int32),
        )
        if means is None:
            return Memory(view, None)
        return Memory(view, same_class(means[:, None], means, class_width(means, self.eta)))

    def update(self, key: Array, memory: Memory, time: Array, own: Array) -> tuple[Memory, Array]:
        agent = jnp.arange(own.size, dtype=jnp.int32)
        view = dataclasses.replace(
            memory.view, own_mean=own, own_radius=self.radius(time, own.size)
        )
        memory = memory._replace(view=_store_replies(view, agent, time))

        peer = jnp.asarray(self.strategy(key, memory.view, memory.members()))
        if peer.shape != agent.shape or not jnp.issubdtype(peer.dtype, jnp.integer):
            raise checks.InputError("a strategy must return one integer peer for each agent")
        exists = (peer >= 0) & (peer < own.size)
        peer = jnp.where(exists, peer, agent).astype(jnp.int32)
        last = jnp.where(peer == agent, view.last, peer)
        memory = memory._replace(
            view=dataclasses.replace(_store_replies(memory.view, peer, time), last=last)
        )
        soft = self.temperature
        members = memory.members() if soft is None else soft_class(memory.view, soft)
        return memory, estimate(memory.view, members, self._score)

    def _score(self, view: View) -> Array:
        scores = self.weighting(view)
        return scores if self.alpha is None else scores * overlap_power(view, self.alpha)

    def peers(self, memory: Memory) -> Array:
        return memory.members()

    def count_peers(self, memory: Memory, means: Array, class_sizes: Array) -> PeerCounts:
        kept = memory.members()
        true = same_class(means[:, None], means, class_width(means, self.eta))
        counts = (fold_rows(jnp.add, mask.astype(jnp.int32)) for mask in (kept, kept & true))
        return PeerCounts(next(counts), next(counts), class_sizes)


def _store_replies(view: View, peer: Array, time: Array) -> View:
    """Store in each agent's memory its peer's current local mean."""
    cells = peer, jnp.arange(peer.size, dtype=jnp.int32)

    def store(table: Array, values: Array) -> Array:
        return table.at[cells].set(
            values, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
        )

    means = store(view.means, rows.take(view.own_mean, peer))
    counts, radii = store(view.counts, checks.floats(time)), store(view.radii, view.own_radius)
    return dataclasses.replace(view, means=means, counts=counts, radii=radii)
