"""Vectors and regression on planted classes, beside the local and the oracle baselines.

Exits non-zero if pooling ends with over 1.5 times the oracle's error.
"""

import sys

import jax
import numpy as np

from experiments.common import arguments, report
from jaxstruct import colme

CLASSES = np.array([[1, 0, -1, 0, 0], [1, 0.5, -1, 0, 0], [0, 0, 0.5, 1, 0]])
TIMES, SIGMA, AGENTS = [30, 100, 300, 1000], 0.5, 90


def main() -> None:
    args, key, rows, worst = arguments(__doc__, runs=20), jax.random.key(0), [], 0.0
    for task, make, learned in (
        ("vectors", colme.gaussian, colme.collaborative(SIGMA)),
        ("regression", colme.linear, colme.regression(SIGMA)),
    ):
        population, last = make(CLASSES, SIGMA, n_agents=AGENTS), {}
        for name, algorithm in {
            "local": colme.local(),
            "learned": learned,
            "oracle": colme.oracle(),
        }.items():
            runs = colme.simulate_many(
                key, population, algorithm, TIMES[-1], runs=args.runs, checkpoints=TIMES
            )
            errors, worst_agent = runs.overall.error.mean(0), runs.by_agent.error.max()
            rows.append([task, name, *(f"{x:#.3g}" for x in (*errors, worst_agent))])
            last[name] = float(errors[-1])
        worst = max(worst, last["learned"] / last["oracle"])
    headers = ["Task", "Pooling", *(f"t = {time:,}" for time in TIMES), "Worst agent at the end"]
    report(args.out / "pooled-models.md", rows, headers)
    if worst > 1.5:
        sys.exit(f"pooling has {worst:.2f} times the oracle's error")


if __name__ == "__main__":
    main()
