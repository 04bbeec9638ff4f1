"""What a gradient costs on one core, in evaluations, and its memory as the horizon grows."""

from functools import partial

import jax

import jaxstruct as js
from benchmarks.common import seconds, show, side_by_side, start

MDP, KEY = js.envs.river_swim(10, ergodic=True), jax.random.key(0)


def regret(delta: float, alpha: float, horizon: int = 20_000) -> jax.Array:
    return js.expected_regret(KEY, MDP, js.c_ucrl(delta, alpha), horizon, runs=200)


def main() -> None:
    repeats = start(__doc__).repeats
    calls = [partial(f, 0.05, 4.0) for f in (regret, jax.grad(regret, 1), jax.grad(regret, (0, 1)))]
    for call in calls:
        call()  # compile
    plain, *gradients = side_by_side([partial(seconds, call) for call in calls], repeats)
    show(
        [[str(k), f"{time / plain:.2f}"] for k, time in enumerate(gradients, 1)],
        ["Parameters", "Evaluations"],
    )
    rows = []
    for horizon in (20_000, 2_000_000):
        program = (
            jax.jit(jax.grad(partial(regret, horizon=horizon), (0, 1))).lower(0.05, 4.0).compile()
        )
        rows.append([f"{horizon:,}", f"{program.memory_analysis().temp_size_in_bytes:,}"])
    show(rows, ["Horizon", "Working memory in bytes"])


if __name__ == "__main__":
    main()
