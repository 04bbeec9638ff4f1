"""Table 4.1 and Figure 4.1 of Asadi (2022), and how often Theorems 10 and 11 hold.

Exits non-zero if a result is further from its reference than the manual allows.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from experiments.common import arguments, draw_means, mean_and_error, report, study
from jaxstruct import colme

SIGMA, DELTA, KEY = 0.5, 0.001, jax.random.key(0)
MEANS = [0.2, 0.4, 0.8]
POPULATION = colme.gaussian(MEANS, SIGMA, n_agents=200)
# For ε = 0.1 and 0.01: an independent C program's mean and standard error, then Table 4.1.
REFERENCE = {
    "rr": [(406.9, 2.5, 696.81), (937.5, 2.2, 1623.69)],
    "restricted": [(395.1, 2.3, 685.45), (915.3, 2.2, 1601.49)],
    "soft": [(83.8, 0.3, 124.92), (627.4, 2.0, 1097.95)],
    "aggressive": [(59.9, 0.3, 82.67), (342.8, 1.2, 491.43)],
    "local": [(42.3, 0.1, 41.11), (1939.2, 2.2, 1924.14)],
    "oracle": [(6.6, 0.05, 5.19), (93.8, 1.6, 87.80)],
}


def table_and_figure(out: Path) -> bool:
    data, rows, agrees = study("colme", out), [], True
    printed, wider = (data.sel(radius_scale=scale, drop=True) for scale in (1, 1.3))
    for name, figures in REFERENCE.items():
        for index, (expected, expected_error, thesis) in enumerate(figures):
            mean, error = mean_and_error(printed["conv"].sel(variant=name)[:, index])
            score = (mean - expected) / np.hypot(error, expected_error)
            scaled = float(wider["conv"].sel(variant=name)[:, index].mean())
            agrees &= abs(score) <= 4 and (
                name in ("local", "oracle") or abs(scaled / thesis - 1) <= 0.15
            )
            rows.append(
                [
                    name,
                    ("0.1", "0.01")[index],
                    f"{expected:,} ± {expected_error}",
                    f"{mean:,.1f} ± {error:.1f} ({score:+.1f})",
                    f"{thesis:,.2f}",
                    f"{scaled:,.1f} ({scaled / thesis - 1:+.0%})",
                ]
            )
    report(
        out / "table-4.1.md",
        rows,
        ["Variant", "ε", "Reference", "Ours (z)", "Table 4.1", "Ours, radius × 1.3"],
    )

    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    by_class = (
        printed["class_precision"]
        .sel(variant=["rr", "restricted"])
        .stack(line=["variant", "class"])
    )
    names = [f"{name}, mean {MEANS[index]}" for name, index in by_class["line"].values]
    by_class = by_class.drop_vars(["line", "variant", "class"]).assign_coords(line=names)
    draw_means(left, by_class.transpose("line", ...))
    draw_means(right, printed["error"])
    left.set(ylabel="class precision")
    right.set(ylabel="error", yscale="log")
    left.legend()
    right.legend()
    figure.savefig(out / "figure-4.1.png", dpi=100)
    return agrees


def theorems(runs: int, out: Path) -> bool:
    algorithm = colme.collaborative(SIGMA, DELTA)
    run = colme.simulate_many(
        KEY, POPULATION, algorithm, 8000, runs=runs, epsilons=[0.01], class_time=True
    )
    promised = [
        colme.guarantees(means, sigma=SIGMA, delta=DELTA, epsilon=0.01) for means in run.means
    ]
    print(f"threshold (4.11): {min(float(one.threshold.min()) for one in promised):.3f}")
    rows, holds = [], True
    for name, field, measured, risk in (
        ("ζ, Theorem 10", "class_time", run.by_agent.class_time, DELTA / 8),
        ("τ, Theorem 11", "mean_time", run.by_agent.conv[..., 0], DELTA / 4),
    ):
        bound = np.stack([getattr(one, field) for one in promised])
        late = float((measured - 1 > bound).mean())
        holds &= late <= risk
        rows.append(
            [name, f"{bound.mean():,.0f}", f"{measured.mean():,.0f}", f"{late:.2g}", f"{risk:.3g}"]
        )
    report(
        out / "theorems.md", rows, ["Time", "Mean bound", "Mean measured", "Share late", "Allowed"]
    )
    return holds


def main() -> None:
    args = arguments(__doc__, runs=100)
    if not table_and_figure(args.out) & theorems(args.runs, args.out):
        sys.exit("a result is too far from its reference")


if __name__ == "__main__":
    main()
