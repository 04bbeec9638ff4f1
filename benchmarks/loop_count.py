"""Sequential loop iterations of the parallel schedule: what a GPU cannot hide behind its width.

The count is the same on any device. Every `while` loop of the program gets a counter.
"""

import argparse
import collections
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
from jax import lax

import jaxstruct as js


def count_iterations(call: Callable[[], Any]) -> tuple[Any, collections.Counter]:
    """The result, and the iterations of each loop that `call` traces, by its body's name."""
    iterations: collections.Counter = collections.Counter()
    while_loop = lax.while_loop

    def counted(condition: Callable, body: Callable, initial: Any) -> Any:
        def counting(state: Any) -> Any:
            jax.debug.callback(lambda: iterations.update([body.__qualname__]))
            return body(state)

        return while_loop(condition, counting, initial)

    with mock.patch.object(lax, "while_loop", counted):
        result = jax.block_until_ready(call())
    jax.effects_barrier()
    return result, iterations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1024)
    runs = parser.parse_args().runs
    mdp = js.envs.river_swim(25, ergodic=True)
    js.solve(mdp)  # once for all runs, and not part of the batch

    def batch(schedule: str) -> js.Run:
        return js.simulate_many(
            jax.random.key(0), mdp, js.ucrl2_l(), 2e5, runs=runs, schedule=schedule
        )

    parallel, iterations = count_iterations(lambda: batch("parallel"))
    for loop, count in iterations.items():
        print(f"{count:7,}  {loop}")
    print(f"{iterations.total():7,}  in all, for {runs:,} runs of ucrl2-l with T = 200,000")
    same = (parallel.counts.transitions == batch("sequential").counts.transitions).all((1, 2, 3))
    print(f"{same.sum():7,}  runs have the same counts as on the sequential schedule")


if __name__ == "__main__":
    main()
