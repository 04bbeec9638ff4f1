"""A user's ColME algorithms, on public names only, beside the built-in ones that they copy."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.common import seconds, show, side_by_side, start
from jaxstruct import colme

RUNS, AGENTS, HORIZON = 5, 200, 2500
Memory = tuple[colme.View, Array]


class OwnLocal(colme.Algorithm):
    def init(self, key: Array, n_agents: int) -> tuple[Array, Array]:
        return jnp.zeros(n_agents), jnp.int32(0)

    def step(
        self, key: Array, memory: tuple[Array, Array], samples: Array
    ) -> tuple[tuple[Array, Array], Array]:
        means, n = memory[0], memory[1] + 1
        means += (samples - means) / n
        return (means, n), means


class OwnColME(colme.Algorithm):
    sigma: float
    delta: float = 0.001
    strategy: Callable = dataclasses.field(
        default=colme.restricted_round_robin, metadata={"static": True}
    )
    weighting: Callable = dataclasses.field(
        default=colme.simple_weighting, metadata={"static": True}
    )

    def init(self, key: Array, n_agents: int) -> Memory:
        table = jnp.zeros((n_agents, n_agents))
        view = colme.View(
            means=table,
            counts=table,
            radii=table + jnp.inf,
            own_mean=jnp.zeros(n_agents),
            own_radius=jnp.array(jnp.inf),
            eta=jnp.array(0.0),
            last=jnp.arange(n_agents),
        )
        return view, jnp.int32(0)

    def step(self, key: Array, memory: Memory, samples: Array) -> tuple[Memory, Array]:
        view, n, agent = memory[0], memory[1] + 1, jnp.arange(len(samples))
        means = view.own_mean + (samples - view.own_mean) / n
        radius = colme.radius(n, sigma=self.sigma, delta=self.delta, n_agents=len(samples))

        def hear(view: colme.View, peer: Array) -> colme.View:
            return dataclasses.replace(
                view,
                means=view.means.at[peer, agent].set(means[peer]),
                counts=view.counts.at[peer, agent].set(n),
                radii=view.radii.at[peer, agent].set(radius),
            )

        view = hear(dataclasses.replace(view, own_mean=means, own_radius=radius), agent)
        peer = self.strategy(key, view, colme.optimistic_class(view))
        view = dataclasses.replace(hear(view, peer), last=jnp.where(peer == agent, view.last, peer))
        return (view, n), colme.estimate(view, colme.optimistic_class(view), self.weighting)

    def peers(self, memory: Memory) -> Array:
        return colme.optimistic_class(memory[0])


def main() -> None:
    repeats, key, rows = start(__doc__).repeats, jax.random.key(0), []
    population = colme.gaussian([0.2, 0.4, 0.8], 0.5, n_agents=AGENTS)
    options = {
        "rr": {"strategy": colme.round_robin},
        "restricted": {},
        "aggressive": {"weighting": colme.aggressive_weighting},
    }
    pairs = {
        name: (OwnColME(sigma=0.5, **given), colme.collaborative(0.5, **given))
        for name, given in options.items()
    }
    for name, pair in (pairs | {"local": (OwnLocal(), colme.local())}).items():
        work = [partial(colme.simulate_many, key, population, x, HORIZON, runs=RUNS) for x in pair]
        errors = [run().overall.error for run in work]  # which also compiles
        np.testing.assert_allclose(*errors, rtol=0.01, err_msg=f"{name} is not a true copy")
        own, built_in = side_by_side([partial(seconds, run) for run in work], repeats)
        rows.append([name, f"{own / RUNS * 1e3:.0f}", f"{built_in / own:.2f}"])
    show(rows, ["A user's copy of", "ms per run", "× the built-in"])


if __name__ == "__main__":
    main()
