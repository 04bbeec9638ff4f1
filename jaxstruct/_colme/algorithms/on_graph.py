"""B-ColME and C-ColME (Galante, Neglia and Leonardi, 2025): agents talk only along a graph.

Directed quantities are [2, E, ...]: side i of edge e is what agent `ends[i, e]` receives.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._colme import limits
from jaxstruct._colme.algorithms.colme import STEP_FUNCTION
from jaxstruct._colme.classes import same_class
from jaxstruct._colme.graphs import random_regular_graph
from jaxstruct._colme.local import Local, of_agents
from jaxstruct._colme.protocol import Algorithm, PeerCounts
from jaxstruct._core import checks, materialize, rows, static
from jaxstruct._core.limits import HORIZON
from jaxstruct._runtime.lanes import warning_if_differentiated


class Memory(NamedTuple):
    alive: Array  # [E] whether the edge is still uncut
    uses: Array  # [E] the steps at which it was
    means: Array  # the local means of the last step
    counts: Array  # and their numbers of samples
    own: Any  # whatever else the algorithm keeps, for each coordinate


class OnGraph(Algorithm):
    graph: Array | None  # [2, E]; None until `sized` draws the default
    fewest_agents: int = static(0)

    @property
    def ends(self) -> Array:
        assert self.graph is not None
        return self.graph

    def sized(self, n_agents: int, dimension: int | None) -> Algorithm:
        if self.graph is None:
            drawn = dataclasses.replace(self, graph=jnp.asarray(random_regular_graph(n_agents).T))
            return drawn.sized(n_agents, dimension)
        checks.within_limit(
            "edges × dimension", self.ends.shape[1] * (dimension or 1), limits.EDGES
        )
        if self.fewest_agents > n_agents:
            raise checks.InputError(
                f"an edge names agent {self.fewest_agents - 1}, but the {n_agents:,} agents are "
                "numbered from 0"
            )
        return self

    def start(self, local: Local, means: Array | None) -> Memory:
        *coordinates, size = local.means.shape
        own = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (*coordinates, *x.shape)), self.blank(size)
        )
        unused = jnp.zeros(self.ends.shape[1], jnp.int32)
        return Memory(unused == 0, unused, local.means, local.counts, own)

    def update(
        self, key: Array, memory: Memory, local: Local, samples: Array
    ) -> tuple[Memory, Array]:
        events, algorithm = (
            max(1, self.ends.shape[1]),
            warning_if_differentiated(self, STEP_FUNCTION),
        )
        now, before = (algorithm.radius(n, local, events) for n in (local.counts, memory.counts))
        allowed = of_agents(now, self.ends) + of_agents(before, self.ends[::-1]) + self.eta
        heard = of_agents(memory.means, self.ends[::-1])
        close = abs(of_agents(local.means, self.ends) - heard) <= allowed
        close = close.all(0) if local.means.ndim > 1 else close
        alive = materialize(memory.alive & close[0] & close[1])

        def combine(kept: Any, heard: Array, own: Array) -> tuple[Any, Array]:
            return self.combine(memory._replace(own=kept), alive, heard, local.counts, own)

        each = jax.vmap(combine) if local.means.ndim > 1 else combine
        kept, estimates = each(memory.own, heard, local.means)
        return Memory(alive, memory.uses + alive, local.means, local.counts, kept), estimates

    def messages(self, memory: Memory, time: Array, n_agents: int) -> Array:
        return 2 * checks.floats(memory.uses).sum() / n_agents

    def blank(self, n_agents: int) -> Any:
        raise NotImplementedError

    def combine(
        self, memory: Memory, alive: Array, heard: Array, n: Array, own: Array
    ) -> tuple[Any, Array]:
        """The algorithm's own memory and the estimates, given this step's surviving edges."""
        raise NotImplementedError

    def in_use(self, alive: Array, memory: Memory) -> Array:
        """Leave out the edges of agents with no sample, which would join any two classes."""
        if not memory.counts.ndim:
            return alive
        return alive & (rows.take(memory.counts, self.ends) > 0).all(0)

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
        true = same_class(means, self.eta, own[::-1], own)
        kinds = memory.alive, memory.alive & true, true
        return PeerCounts(*(1 + self.degrees(edges, len(means)) for edges in kinds))


class Messages(OnGraph):
    """B-ColME. Its memory holds [2, E, depth − 1, 2] messages: a sum and a count for each depth."""

    depth: int = static(4)

    def sized(self, n_agents: int, dimension: int | None) -> Algorithm:
        sized: Any = super().sized(n_agents, dimension)
        size = sized.ends.shape[1] * self.depth * (dimension or 1)
        checks.within_limit("edges × depth × dimension", size, 4 * limits.EDGES)
        return sized

    def blank(self, n_agents: int) -> Array:
        return jnp.zeros((*self.ends.shape, self.depth - 1, 2))

    def combine(
        self, memory: Memory, alive: Array, heard: Array, n: Array, own: Array
    ) -> tuple[Array, Array]:
        live = self.in_use(alive, memory)[:, None, None]
        old = jnp.where(live, memory.own, 0)
        # A sender passes on all that it received, except what came over this same edge.
        relayed = (rows.take(self.inflow(old, own.size), self.ends) - old)[::-1]
        behind = checks.floats(of_agents(memory.counts, self.ends[::-1]))
        direct = behind[..., None] * jnp.stack([heard, jnp.ones_like(heard)], -1)
        new = jnp.concatenate([direct[:, :, None], relayed], axis=2)
        sums, counts = self.inflow(rows.total(jnp.where(live, new, 0).mT), own.size).T
        return new[:, :, :-1], own + (sums - counts * own) / jnp.maximum(n + counts, 1)


class Consensus(OnGraph):
    """C-ColME. Its memory holds each agent's estimate, and the steps since a cut reached it."""

    def blank(self, n_agents: int) -> tuple[Array, Array]:
        return jnp.zeros(n_agents), jnp.full(n_agents, -1, jnp.int32)

    def combine(
        self, memory: Memory, alive: Array, heard: Array, n: Array, own: Array
    ) -> tuple[tuple[Array, Array], Array]:
        estimates, age = memory.own
        is_cut = memory.alive & ~alive
        alive = self.in_use(alive, memory)
        if n.ndim:
            age = jnp.where(memory.counts > 0, age, -1)
        signal = jnp.where(
            alive, rows.take(age, self.ends[::-1]) + 1, jnp.where(is_cut, -1, HORIZON)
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
