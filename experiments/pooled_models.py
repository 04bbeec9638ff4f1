"""Vectors and regression on planted classes, beside going alone and being told the classes.

pooled-models.csv is from 20 runs of 90 agents in three classes, with 5 dimensions and σ = 0.5.
`error_at_T` is the mean Euclidean error after T steps, and `worst_agent` the largest error at the
end, of any agent in any run.

Exits non-zero if learned pooling ends with over 1.5 times the oracle's error.
"""

import sys

import jax
import numpy as np

from experiments.common import parse_out, write_table
from jaxstruct import colme

CLASSES = np.array([[1, 0, -1, 0, 0], [1, 0.5, -1, 0, 0], [0, 0, 0.5, 1, 0]])
TIMES = [30, 100, 300, 1000]
SIGMA, AGENTS, RUNS = 0.5, 90, 20


def main() -> None:
    parse_out(__doc__)
    key = jax.random.key(0)
    rows, worst = [], 0.0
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
                key, population, algorithm, TIMES[-1], runs=RUNS, checkpoints=TIMES
            )
            errors = runs.overall.error.mean(0)
            row = {"task": task, "pooling": name}
            row |= {f"error_at_{time}": f"{x:#.3g}" for time, x in zip(TIMES, errors, strict=True)}
            rows.append(row | {"worst_agent": f"{runs.by_agent.error.max():#.3g}"})
            last[name] = float(errors[-1])
        worst = max(worst, last["learned"] / last["oracle"])
    write_table("pooled-models", rows)
    if worst > 1.5:
        sys.exit(f"pooling has {worst:.2f} times the oracle's error")


if __name__ == "__main__":
    main()
