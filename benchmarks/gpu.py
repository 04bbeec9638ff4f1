"""Measures every family on JAX's default device, checks it against the CPU, and writes JSON.

It runs from a checkout with only jax, NumPy and SciPy. Each batch runs in a process of its
own, which is stopped when its share of the time is spent, and the file is rewritten after each.
"""

import argparse
import json
import multiprocessing
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.cases import CASES

COMPARED_RUNS = 32


def measure(name: str, runs: int, horizon: int) -> dict[str, Any]:
    """Time a batch, repeat it, and make its first runs again on the CPU's sequential schedule."""
    case = CASES[name]

    def batch(runs: int, schedule: str) -> tuple[np.ndarray, float]:
        simulate = partial(case.family.simulate_many, jax.random.key(0), *case.arguments(), horizon)
        began = time.perf_counter()
        outcome = np.asarray(case.outcome(simulate(runs=runs, schedule=schedule)), float)
        return outcome, time.perf_counter() - began

    (first, cold), (second, seconds) = batch(runs, "parallel"), batch(runs, "parallel")
    with jax.default_device(jax.devices("cpu")[0]):
        expected, _ = batch(min(runs, COMPARED_RUNS), "sequential")
    own = first[: expected.size]
    # Rounding can break a tie the other way, and the two runs then part. Their means still agree.
    slack = 4 * np.std(own - expected) / np.sqrt(own.size) + 1e-4 * abs(expected).mean()
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.local_device_count(),
        "steps_per_second": runs * horizon / seconds,
        "seconds": seconds,
        "compile_seconds": cold - seconds,
        "repeatable": bool((first == second).all()),
        "share_equal_to_cpu": float(np.isclose(own, expected, rtol=1e-4).mean()),
        "agrees_with_cpu": bool(abs(np.mean(own - expected)) <= slack),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--seconds", type=float, default=460, help="the time limit")
    parser.add_argument("--scale", type=float, default=1, help="multiplies runs and horizons")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    batches = [(name, CASES[name].runs) for name in args.only]
    batches += [("ucrl2-l", runs) for runs in (16_384, 1) if "ucrl2-l" in args.only]
    deadline, rows = time.monotonic() + args.seconds, []
    for number, (name, runs) in enumerate(batches):
        sizes = [max(1, round(args.scale * size)) for size in (runs, CASES[name].horizon)]
        row = dict(zip(("case", "runs", "horizon"), (name, *sizes), strict=True))
        allowed = (deadline - time.monotonic()) * min(1, 2 / (len(batches) - number))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            try:
                row |= pool.apply_async(measure, (name, *sizes)).get(max(allowed, 0))
            except Exception as error:  # the other batches are still worth the device's time
                row["error"] = repr(error)
        rows.append(row)
        print(row, flush=True)
        args.out.write_text(json.dumps({"jax": jax.__version__, "batches": rows}, indent=1))
    for row in rows:
        if not row.get("agrees_with_cpu") or row["repeatable"] < CASES[row["case"]].repeatable:
            raise SystemExit(f"a batch failed or ran out of time: see {args.out}")


if __name__ == "__main__":
    main()
