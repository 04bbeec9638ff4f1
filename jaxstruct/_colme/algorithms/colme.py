"""ColME, Algorithm 9 of Asadi (2022): every agent may query every other."""

from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxstruct._colme import classes, limits
from jaxstruct._colme.algorithms import weightings
from jaxstruct._colme.algorithms.strategies import Strategy, chosen_peers
from jaxstruct._colme.algorithms.weightings import Weighting, estimate, overlap_power
from jaxstruct._colme.local import Local
from jaxstruct._colme.noise import Noise
from jaxstruct._colme.protocol import Algorithm, PeerCounts, warning_of_steps
from jaxstruct._colme.view import (
    EXPONENT,
    View,
    blank_view,
    optimistic_class,
    soft_class,
    with_own_means,
    with_replies,
)
from jaxstruct._core import checks, static


class Memory(NamedTuple):
    view: View
    true_classes: Array | None  # [peer, agent], for the oracle
    queries: Array  # [agent] how many it has made


class ColME(Algorithm[Memory]):
    """Algorithm 9, for all agents at once. `collaborative` describes the fields."""

    scales: ClassVar[dict[str, str]] = {"alpha": "non_negative"}

    alpha: Array | None = None
    temperature: Array | None = None
    strategy: Strategy = static(None)
    weighting: Weighting = static(None)
    oracle: bool = static(False)

    def start(self, local: Local, means: Array | None) -> Memory:
        """Lines 1 and 2: x̄(a, l) = 0 and n(a, l) = 0, so every agent is in every class."""
        view = blank_view(local, self._radii(local)[0], self.eta, self.temperature)
        true_classes = None if means is None else classes.class_table(means, self.eta)
        return Memory(view, true_classes, jnp.zeros(local.n_agents, jnp.int32))

    def update(
        self, key: Array, memory: Memory, local: Local, samples: Array
    ) -> tuple[Memory, Array]:
        """Lines 4 to 14. Agent a holds the mean x̄(a, l) of n(a, l) samples of each peer l.

        Perceive:  x̄(a, a) = the mean of a's own samples, and n(a, a) = their number
        Query:     C(a) = {l : |x̄(a, a) − x̄(a, l)| − β(n(a, a)) − β(n(a, l)) ≤ η}
                   l = strategy(C(a)); x̄(a, l) = x̄(l, l), and n(a, l) = n(l, l)
        Estimate:  C(a) again; μ(a) = Σ over l in C(a) of α(a, l) x̄(a, l), where Σ α(a, l) = 1
        """
        # Perceive
        radii, noise = self._radii(local)
        view = with_own_means(memory.view, local, radii)

        # Query
        members = self._class(view, memory)
        peer = chosen_peers(self.strategy, key, view, members)
        view = with_replies(view, peer, local, noise)
        queries = memory.queries + (peer != jnp.arange(local.n_agents))

        # Estimate
        members = self._class(view, memory, self.temperature)
        estimates = estimate(view, members, self._weighting())
        return Memory(view, memory.true_classes, queries), estimates

    def _class(self, view: View, memory: Memory, temperature: Array | None = None) -> Array:
        """C(a) as a [peer, agent] mask, or at a temperature as degrees of membership."""
        if memory.true_classes is not None:
            return memory.true_classes
        return optimistic_class(view) if temperature is None else soft_class(view, temperature)

    def _weighting(self) -> Weighting:
        """α(a, l) before it is normalised."""
        if (exponent := self.alpha) is None:
            return self.weighting
        return lambda view: self.weighting(view) * overlap_power(view, exponent)

    def _radii(self, local: Local) -> tuple[Array, Noise]:
        """β(n(a, a)) of each agent, and the noise that it rests on."""
        flat = weightings.simple_weighting, weightings.class_uniform_weighting
        is_stepwise = self.weighting in flat and self.alpha is None and self.temperature is None
        algorithm = warning_of_steps(self) if is_stepwise else self
        noise = algorithm.noise(local)
        return algorithm.radius(local.counts, noise, local.n_agents * local.width), noise

    def sized(self, n_agents: int, dimension: int | None) -> Self:
        advice = "; use the graph versions, b-colme or c-colme"
        checks.within_limit("the number of agents", n_agents, limits.DENSE_AGENTS, advice)
        cells = n_agents**2 * (dimension or 1)
        checks.within_limit("agents² × dimension", cells, limits.TABLE, advice)
        return self

    def is_valid(self) -> Array:
        valid = super().is_valid()
        for domain, value in ((EXPONENT, self.alpha), (checks.TEMPERATURE, self.temperature)):
            valid &= value is None or domain.holds(value)
        return valid

    def needs_means(self) -> bool:
        return self.oracle

    def messages(self, memory: Memory, time: Array, n_agents: int) -> Array:
        return checks.floats(memory.queries).mean()

    def peers(self, memory: Memory) -> Array:
        return self._class(memory.view, memory) & (memory.view.counts > 0)

    def count_peers(self, memory: Memory, means: Array, class_sizes: Array) -> PeerCounts:
        return classes.count_peers(self._class(memory.view, memory), means, self.eta, class_sizes)
