"""ColME against going alone: Table 4.1, Figure 4.1 and Theorems 10 and 11 of Asadi (2022).

The thesis's population has 200 agents with the means 0.2, 0.4 and 0.8, σ = 0.5 and δ = 0.001.

colme.csv is from 100 runs of 2,500 steps. `mean` is conv(ε), the step from which an agent's error
stays within ε, averaged over the agents. `agents_p95` is its 95th percentile over all agents of all
runs. An agent that has not settled at the end counts as 2,501, and `unsettled` is their share.
`thesis` is the value in Table 4.1. The printed radius converges sooner than that, and
`wider_radius` is our mean with a radius 1.3 times as wide, a factor that we fitted.

colme-theorems.csv is from 100 runs of 8,000 steps of `restricted`, at ε = 0.01. It sets each
agent's time to find its class (ζ, Theorem 10) and its mean (τ, Theorem 11) beside its bound. `late`
is the share of agents that miss their bound, and `allowed` the share that the theorem allows.
`threshold` is the ε of (4.11), below which the bound promises a gain on going alone.

colme-graphs.csv is for the graph versions of Galante, Neglia and Leonardi (2025). It has the error
after 2,000 steps, over all agents of 3 runs: 10,000 agents on a random graph of degree 10, with the
means 0 and 1 and σ = 2.

Exits non-zero if a mean is more than four combined standard errors from its reference, if the wider
radius misses a collaborative row of Table 4.1 by over 15%, or if too many agents are late.
"""

import functools
import sys
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from experiments.common import References, draw_mean, estimate, parse_out, write_figure, write_table
from jaxstruct import colme

SIGMA, DELTA, KEY = 0.5, 0.001, jax.random.key(0)
MEANS, EPSILONS = [0.2, 0.4, 0.8], [0.1, 0.01]
RUNS = 100
Runs = dict[str, Any]  # by variant, what `colme.simulate_many` returns
POPULATION = colme.gaussian(MEANS, SIGMA, n_agents=200)
# For each ε: an independent C program's mean and standard error, then Table 4.1.
REFERENCE = {
    "rr": [(406.9, 2.5, 696.81), (937.5, 2.2, 1623.69)],
    "restricted": [(395.1, 2.3, 685.45), (915.3, 2.2, 1601.49)],
    "soft": [(83.8, 0.3, 124.92), (627.4, 2.0, 1097.95)],
    "aggressive": [(59.9, 0.3, 82.67), (342.8, 1.2, 491.43)],
    "local": [(42.3, 0.1, 41.11), (1939.2, 2.2, 1924.14)],
    "oracle": [(6.6, 0.05, 5.19), (93.8, 1.6, 87.80)],
}


def simulate_variants(radius_scale: float) -> Runs:
    collaborative = functools.partial(colme.collaborative, SIGMA, DELTA, radius_scale=radius_scale)
    variants = {
        "rr": collaborative(strategy=colme.round_robin),
        "restricted": collaborative(),
        "soft": collaborative(weighting=colme.soft_weighting),
        "aggressive": collaborative(weighting=colme.aggressive_weighting),
        "local": colme.local(),
        "oracle": colme.oracle(),
    }
    return {
        name: colme.simulate_many(KEY, POPULATION, algorithm, 2500, runs=RUNS, epsilons=EPSILONS)
        for name, algorithm in variants.items()
    }


def convergence(printed: Runs, wider: Runs, references: References) -> bool:
    rows, gives_the_table = [], True
    for name, runs in printed.items():
        for index, (expected, its_error, thesis) in enumerate(REFERENCE[name]):
            conv = runs.overall.conv[:, index]
            wider_conv = wider[name].overall.conv[:, index].mean()
            if name not in ("local", "oracle"):
                gives_the_table &= abs(wider_conv / thesis - 1) <= 0.15
            rows.append(
                {
                    "variant": name,
                    "epsilon": EPSILONS[index],
                    **estimate(conv, decimals=1),
                    "agents_p95": f"{np.quantile(runs.by_agent.conv[..., index], 0.95):.0f}",
                    "unsettled": f"{runs.overall.unsettled[:, index].mean():.2%}",
                    **references.compare(conv, (expected, its_error)),
                    "thesis": thesis,
                    "wider_radius": f"{wider_conv:.1f}",
                }
            )
    write_table("colme", rows)
    return gives_the_table


def precision_and_error(printed: Runs) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, runs in printed.items():
        draw_mean(right, runs.times[0], runs.overall.error, name)
        if name in ("rr", "restricted"):
            for index, mean in enumerate(MEANS):
                precision = runs.by_class.precision[:, index]
                draw_mean(left, runs.times[0], precision, f"{name}, mean {mean}")
    left.set(ylabel="class precision")
    right.set(ylabel="error", yscale="log")
    return figure


def theorems() -> bool:
    algorithm = colme.collaborative(SIGMA, DELTA)
    run = colme.simulate_many(
        KEY, POPULATION, algorithm, 8000, runs=RUNS, epsilons=[0.01], class_time=True
    )
    promised = [
        colme.guarantees(means, sigma=SIGMA, delta=DELTA, epsilon=0.01) for means in run.means
    ]
    threshold = min(float(one.threshold.min()) for one in promised)
    rows, holds = [], True
    for field, measured, risk in (
        ("class_time", run.by_agent.class_time, DELTA / 8),
        ("mean_time", run.by_agent.conv[..., 0], DELTA / 4),
    ):
        bound = np.stack([getattr(one, field) for one in promised])
        late = float((measured - 1 > bound).mean())
        holds &= late <= risk
        rows.append(
            {
                "time": field,
                "mean_bound": f"{bound.mean():.0f}",
                "mean_measured": f"{measured.mean():.0f}",
                "late": f"{late:.2g}",
                "allowed": f"{risk:.3g}",
                "threshold": f"{threshold:.3f}",
            }
        )
    write_table("colme-theorems", rows)
    return holds


def graphs() -> None:
    sigma = 2.0
    population = colme.gaussian([0, 1], sigma, n_agents=10_000)
    variants = {
        "local": colme.local(),
        "b-colme": colme.b_colme(sigma),
        "c-colme": colme.c_colme(sigma),
    }
    rows = []
    for name, algorithm in variants.items():
        runs = colme.simulate_many(KEY, population, algorithm, 2000, runs=3)
        errors = np.asarray(runs.by_agent.error)
        found = {"mean": errors.mean(), "p95": np.quantile(errors, 0.95), "worst": errors.max()}
        rows.append({"variant": name} | {column: f"{x:.2g}" for column, x in found.items()})
    write_table("colme-graphs", rows)


def main() -> None:
    parse_out(__doc__)
    references = References()
    printed = simulate_variants(radius_scale=1.0)
    gives_the_table = convergence(printed, simulate_variants(radius_scale=1.3), references)
    write_figure("figure-4.1", precision_and_error(printed))
    theorems_hold = theorems()
    graphs()
    references.exit_if_far()
    if not gives_the_table:
        sys.exit("the wider radius misses Table 4.1 by over 15%")
    if not theorems_hold:
        sys.exit("more agents miss their bound than the theorems allow")


if __name__ == "__main__":
    main()
