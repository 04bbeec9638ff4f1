"""B-ColME and C-ColME (Galante, Neglia and Leonardi, 2025): agents talk only along a graph.

Directed quantities are [2, E, ...]: side i of edge e is what agent `ends[i, e]` receives.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxstruct._colme import limits
from jaxstruct._colme.graphs import random_regular_graph
from jaxstruct._colme.protocol import Algorithm, PeerCounts, class_width, same_class
from jaxstruct._core import checks, materialize, rows, static


class Memory(NamedTuple):
    alive: Array  # [E] whether the edge is still uncut
    previous: Array  # [agent] the local means of the last step
    own: Any  # whatever else the algorithm keeps


class OnGraph(Algorithm):
    graph: Array | None  # [2, E]; None until `sized` draws the default
    fewest_agents: int = static(0)

    @property
    def ends(self) -> Array:
        assert self.graph is not None
        return self.graph

    def sized(self, n_agents: int) -> Algorithm:
        if self.graph is None:
            return dataclasses.replace(self, graph=jnp.asarray(random_regular_graph(n_agents).T))
        if self.fewest_agents > n_agents:
            raise checks.InputError(
                f"an edge names agent {self.fewest_agents - 1}, but the {n_agents:,} agents are "
                "numbered from 0"
            )
        return self

    def start(self, n_agents: int, means: Array | None) -> Memory:
        alive = jnp.ones(self.ends.shape[1], bool)
        return Memory(alive, jnp.zeros(n_agents), self.blank(n_agents))

    def update(self, key: Array, memory: Memory, time: Array, own: Array) -> tuple[Memory, Array]:
        events = max(1, self.ends.shape[1])
        allowed = self.radius(time, events) + self.radius(time - 1, events) + self.eta
        heard = rows.take(memory.previous, self.ends[::-1])
        close = abs(rows.take(own, self.ends) - heard) <= allowed
        alive = materialize(memory.alive & close[0] & close[1])
        kept, estimates = self.combine(memory, alive, heard, time, own)
        return Memory(alive, own, kept), estimates

    def blank(self, n_agents: int) -> Any:
        raise NotImplementedError

    def combine(
        self, memory: Memory, alive: Array, heard: Array, time: Array, own: Array
    ) -> tuple[Any, Array]:
        """The algorithm's own memory and the estimates, given this step's surviving edges."""
        raise NotImplementedError

    def inflow(self, received: Array, n_agents: int) -> Array:
        """Sum [2, E, ...] over each agent's edges."""
        total = jnp.zeros((n_agents, *received.shape[2:]), received.dtype)
        return total.at[self.ends].add(
            received, mode="promise_in_bounds", wrap_negative_indices=False
        )

    def degrees(self, edges: Array, n_agents: int) -> Array:
        return self.inflow(jnp.broadcast_to(edges, self.ends.shape).astype(jnp.int32), n_agents)

    def peers(self, memory: Memory) -> Array:
        return self.ends.T[memory.alive]

    def count_peers(self, memory: Memory, means: Array, class_sizes: Array) -> PeerCounts:
        own = rows.take(means, self.ends)
        true = same_class(own[::-1], own, class_width(means, self.eta))
        kinds = memory.alive, memory.alive & true, true
        return PeerCounts(*(1 + self.degrees(edges, means.size) for edges in kinds))


class Messages(OnGraph):
    """B-ColME. Its memory holds [2, E, depth − 1, 2] messages: a sum and a count for each depth."""

    depth: int = static(4)

    def sized(self, n_agents: int) -> Algorithm:
        sized: Any = super().sized(n_agents)
        checks.within_limit("edges × depth", sized.ends.shape[1] * self.depth, 4 * limits.EDGES)
        return sized

    def blank(self, n_agents: int) -> Array:
        return jnp.zeros((*self.ends.shape, self.depth - 1, 2))

    def combine(
        self, memory: Memory, alive: Array, heard: Array, time: Array, own: Array
    ) -> tuple[Array, Array]:
        live = alive[:, None, None]
        old = jnp.where(live, memory.own, 0)
        # A sender passes on all that it received, except what came over this same edge.
        relayed = (rows.take(self.inflow(old, own.size), self.ends) - old)[::-1]
        direct = checks.floats(time - 1) * jnp.stack([heard, jnp.ones_like(heard)], -1)
        new = jnp.concatenate([direct[:, :, None], relayed], axis=2)
        sums, counts = self.inflow(rows.total(jnp.where(live, new, 0).mT), own.size).T
        return new[:, :, :-1], own + (sums - counts * own) / (time + counts)


class Consensus(OnGraph):
    """C-ColME. Its memory holds each agent's estimate, and the steps since a cut reached it."""

    def blank(self, n_agents: int) -> tuple[Array, Array]:
        return jnp.zeros(n_agents), jnp.full(n_agents, -1, jnp.int32)

    def combine(
        self, memory: Memory, alive: Array, heard: Array, time: Array, own: Array
    ) -> tuple[tuple[Array, Array], Array]:
        estimates, age = memory.own
        signal = jnp.where(
            alive, rows.take(age, self.ends[::-1]) + 1, jnp.where(memory.alive, -1, time)
        )
        age = 1 + age.at[self.ends].min(
            signal, mode="promise_in_bounds", wrap_negative_indices=False
        )

        neighbours = self.degrees(alive, own.size)
        degree = rows.take(neighbours, self.ends)
        level = rows.take(estimates, self.ends)
        flow = jnp.where(alive, (level[1] - level[0]) / (1 + jnp.maximum(degree[0], degree[1])), 0)
        mixed = estimates - own + self.inflow(jnp.stack([flow, -flow]), own.size)
        # Alone, an agent would only mix in its own older, worse means.
        inertia = jnp.where(neighbours > 0, checks.floats(age) / checks.floats(age + 1), 0)
        estimates = own + inertia * mixed
        return (estimates, age), estimates
