"""ColME, Algorithm 9 of Asadi (2022): every agent may query every other."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxstruct._colme import classes, limits
from jaxstruct._colme.algorithms import weightings
from jaxstruct._colme.algorithms.strategies import Strategy
from jaxstruct._colme.algorithms.weightings import Weighting, estimate, overlap_power
from jaxstruct._colme.local import Local, of_agents
from jaxstruct._colme.protocol import Algorithm, PeerCounts
from jaxstruct._colme.view import EXPONENT, View, optimistic_class, soft_class
from jaxstruct._core import checks, static
from jaxstruct._runtime.lanes import warning_if_differentiated

STEP_FUNCTION = (
    "these estimates are step functions of delta and sigma, so autodiff gives 0; "
    "use jaxstruct.expected, or collaborative(temperature=...)"
)


class Memory(NamedTuple):
    view: View
    told: Array | None  # the oracle's [peer, agent] true classes
    answers: Array  # [agent] the number of its queries

    def members(self) -> Array:
        return optimistic_class(self.view) if self.told is None else self.told


class Dense(Algorithm):
    scales: ClassVar[dict[str, str]] = {"alpha": "non_negative"}

    alpha: Array | None = None
    temperature: Array | None = None
    strategy: Strategy = static(None)
    weighting: Weighting = static(None)
    oracle: bool = static(False)

    def sized(self, n_agents: int, dimension: int | None) -> Algorithm:
        advice = "; use the graph versions, b-colme or c-colme"
        checks.within_limit("the number of agents", n_agents, limits.DENSE_AGENTS, advice)
        checks.within_limit(
            "agents² × dimension", n_agents**2 * (dimension or 1), limits.TABLE, advice
        )
        return self

    def is_valid(self) -> Array:
        valid = super().is_valid()
        for domain, value in ((EXPONENT, self.alpha), (checks.TEMPERATURE, self.temperature)):
            valid &= value is None or domain.holds(value)
        return valid

    def needs_means(self) -> bool:
        return self.oracle

    def start(self, local: Local, means: Array | None) -> Memory:
        *coordinates, size = local.means.shape
        blank = jnp.zeros((size, size))
        view = View(
            means=jnp.zeros((*coordinates, size, size)),
            counts=blank,
            radii=blank + jnp.inf,
            own_mean=_own_mean(local),
            own_radius=self.radius(local.counts, local, size),
            eta=self.eta,
            last=jnp.arange(size, dtype=jnp.int32),
            temperature=self.temperature,
        )
        told = None if means is None else classes.class_table(means, self.eta)
        return Memory(view, told, jnp.zeros(size, jnp.int32))

    def update(
        self, key: Array, memory: Memory, local: Local, samples: Array
    ) -> tuple[Memory, Array]:
        size = local.means.shape[-1]
        agent, algorithm = jnp.arange(size, dtype=jnp.int32), self
        is_flat = self.weighting in (
            weightings.simple_weighting,
            weightings.class_uniform_weighting,
        )
        if is_flat and self.alpha is None and self.temperature is None:
            algorithm = warning_if_differentiated(self, STEP_FUNCTION)
        radius = algorithm.radius(local.counts, local, size)
        view = dataclasses.replace(memory.view, own_mean=_own_mean(local), own_radius=radius)
        memory = memory._replace(view=_store_replies(view, agent, local))

        peer = jnp.asarray(self.strategy(key, memory.view, memory.members()))
        if peer.shape != agent.shape or not jnp.issubdtype(peer.dtype, jnp.integer):
            raise checks.InputError("a strategy must return one integer peer for each agent")
        exists = (peer >= 0) & (peer < size)
        peer = jnp.where(exists, peer, agent).astype(jnp.int32)
        last = jnp.where(peer == agent, view.last, peer)
        view = dataclasses.replace(_store_replies(memory.view, peer, local), last=last)
        memory = Memory(view, memory.told, memory.answers + (peer != agent))
        soft = self.temperature
        members = memory.members() if soft is None else soft_class(memory.view, soft)
        return memory, estimate(memory.view, members, self._score)

    def _score(self, view: View) -> Array:
        scores = self.weighting(view)
        return scores if self.alpha is None else scores * overlap_power(view, self.alpha)

    def messages(self, memory: Memory, time: Array, n_agents: int) -> Array:
        return checks.floats(memory.answers).mean()

    def peers(self, memory: Memory) -> Array:
        return memory.members() & (memory.view.counts > 0)

    def count_peers(self, memory: Memory, means: Array, class_sizes: Array) -> PeerCounts:
        return classes.count_peers(memory.members(), means, self.eta, class_sizes)


def _own_mean(local: Local) -> Array:
    return local.means[:, None] if local.means.ndim > 1 else local.means


def _store_replies(view: View, peer: Array, local: Local) -> View:
    """Store in each agent's memory its peer's current local mean."""
    cells = ..., peer, jnp.arange(peer.size, dtype=jnp.int32)

    def store(table: Array, values: Array) -> Array:
        return table.at[cells].set(
            of_agents(values, peer),
            mode="promise_in_bounds",
            unique_indices=True,
            wrap_negative_indices=False,
        )

    means, counts = store(view.means, local.means), store(view.counts, checks.floats(local.counts))
    return dataclasses.replace(
        view, means=means, counts=counts, radii=store(view.radii, view.own_radius)
    )
