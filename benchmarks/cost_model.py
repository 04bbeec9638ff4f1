"""A model of a batch on a GPU: its kernel launches, host round trips and bytes moved.

It is a model, not a measurement. Each loop's cost comes from compiling for an H100, and its number
of iterations from running the parallel schedule on the CPU. Run it through `.ci/h100`.
"""

import argparse
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import lax

import jaxstruct as js
from benchmarks.common import show
from benchmarks.h100 import ONCE, compile_for_h100, loop_costs
from benchmarks.loops import count_iterations
from jaxstruct._mdp.engine import blocks, stepping
from jaxstruct._mdp.family import LEARNERS
from jaxstruct._mdp.simulation.jobs import make_job
from jaxstruct._mdp.simulation.simulate import SIMULATOR
from jaxstruct._runtime.batch import _run_vectorised

CASES = ["ucrl2-l:1024", "c-ucrl:256", "psrl:128", "ucrl2-l:16384"]
HORIZON = 200_000
COUNTED_RUNS = 1024  # a wider batch is taken to iterate as this many runs do with its blocks
COMPARED_RUNS = 8
_WHILE_LOOP = lax.while_loop


def scalar_block(key: Any, sampler: Any, policy: Any, now: Any, stop: Any, length: int) -> Any:
    """Take the same steps as a block, with the scalar loop, which a CPU runs far faster."""

    @jax.custom_batching.sequential_vmap
    def advance(key: Any, tables: Any, *rest: Any) -> Any:
        with mock.patch.object(lax, "while_loop", _WHILE_LOOP):  # so that these are not counted
            return stepping.advance(key, tables._replace(slots=sampler.slots), *rest)

    return advance(key, sampler, policy, now, jax.numpy.minimum(stop, now.time + length))


def model(name: str, runs: int) -> list[str]:
    key, mdp, learner = jax.random.key(0), js.envs.river_swim(25, ergodic=True), LEARNERS[name]()
    work = SIMULATOR.work(make_job(key, mdp, learner, HORIZON, 100), "parallel")
    batch = partial(_run_vectorised, work.lane, runs)
    costs = loop_costs(compile_for_h100(batch, work.shared, np.int32(0), np.int32(runs)))

    counted = min(runs, COUNTED_RUNS)
    with mock.patch.object(blocks, "lane_count", return_value=runs):
        with mock.patch.object(blocks, "advance", scalar_block):
            batch = partial(_run_vectorised, work.lane, counted, work.shared, 0, counted)
            _, iterations = count_iterations(batch)
        parallel, sequential = (
            js.simulate_many(key, mdp, learner, HORIZON, runs=COMPARED_RUNS, schedule=schedule)
            for schedule in ("parallel", "sequential")
        )
    iterations[ONCE] = 1
    assert costs.keys() == iterations.keys(), "a loop has no count, or no cost"
    rows = [[loop, *(f"{x:,}" for x in (iterations[loop], *cost))] for loop, cost in costs.items()]
    show(rows, [f"{name}, {runs:,} runs", "Iterations", "Launches each", "Trips", "Bytes"])

    same = (parallel.counts.transitions == sequential.counts.transitions).all((1, 2, 3)).sum()
    launches, trips, moved = sum(iterations[loop] * np.array(x) for loop, x in costs.items())
    totals = f"{launches:,}", f"{trips:,}", f"{moved / 1e9:,.0f}"
    return [name, f"{runs:,}", *totals, f"{same} of {COMPARED_RUNS}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="LEARNER:RUNS")
    cases = [case.split(":") for case in parser.parse_args().cases]
    rows = [model(name, int(runs)) for name, runs in cases]
    show(rows, ["Learner (model)", "Runs", "Launches", "Round trips", "GB moved", "Equal counts"])


if __name__ == "__main__":
    main()
