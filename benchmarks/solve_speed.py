"""The time that `solve` takes on MDPs of several shapes, and its growth along a chain."""

from functools import partial

import jax

import jaxstruct as js
from benchmarks.common import seconds, show, start


def main() -> None:
    start(__doc__)
    key, rows = jax.random.key(0), []
    mdps = {f"riverswim-{size}": js.envs.river_swim(size) for size in (25, 10_000, 100_000)}
    mdps |= {
        "four-room-100": js.envs.four_room(100),
        "random-10000x3": js.envs.random_mdp(key, 10_000, 3),
    }
    for name, mdp in mdps.items():
        sweeps = js.solve(mdp).sweeps
        rows.append([name, f"{sweeps}", f"{seconds(partial(js.solve, mdp)):.2g}"])
    many = jax.vmap(lambda key: js.envs.garnet(key, 20, 4, 3))(jax.random.split(key, 1000))
    batch = partial(jax.jit(jax.vmap(js.solve)), many)
    rows.append(
        ["1,000 of garnet-20x4, under vmap", f"{batch().sweeps.max()}", f"{seconds(batch):.2g}"]
    )
    show(rows, ["MDP", "Sweeps", "Seconds"])


if __name__ == "__main__":
    main()
