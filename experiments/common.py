"""The helpers that the experiments share."""

import argparse
import math
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas
import xarray
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxstruct as js

DOCS = Path(__file__).parents[1] / "docs"
Row = dict[str, object]  # of a table, by column
Reference = tuple[float, float]  # an independent program's mean, and its standard error


def parse_out(description: str | None) -> Path:
    """Read the command line, and return the folder that keeps the runs."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = Path("results/experiments")
    parser.add_argument(
        "--out", type=Path, default=default, help="where a study, if any, keeps its runs"
    )
    return parser.parse_args().out


def settings(name: str) -> dict[str, object]:
    """Read one of this folder's study files."""
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))


def study(name: str, out: Path, bounds: bool = False) -> xarray.Dataset:
    """Run or resume one of this folder's study files."""
    return js.sweep(settings(name), out / name, bounds=bounds)


def write_table(name: str, rows: Sequence[Row]) -> None:
    path = DOCS / "tables" / f"{name}.csv"
    pandas.DataFrame(rows).to_csv(path, index=False, lineterminator="\n")
    print("wrote", path)


def write_figure(name: str, figure: Figure) -> None:
    path = DOCS / "figures" / f"{name}.png"
    figure.savefig(path, dpi=100)
    print("wrote", path)


def rounded(value: ArrayLike) -> str:
    """Round to a whole number, but keep three significant digits below 100."""
    value = float(value)
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: ArrayLike) -> Row:
    """The columns `mean`, `median` and `p95`."""
    values = np.asarray(values, float)
    median, p95 = np.quantile(values, [0.5, 0.95])
    return {"mean": rounded(values.mean()), "median": rounded(median), "p95": rounded(p95)}


def mean_and_error(values: ArrayLike) -> tuple[float, float]:
    values = np.asarray(values, float)
    return values.mean(), values.std(ddof=1) / np.sqrt(values.size)


def estimate(values: ArrayLike, decimals: int = 0) -> Row:
    """The columns `mean` and `se`."""
    mean, error = mean_and_error(values)
    return {"mean": f"{mean:.{decimals}f}", "se": f"{error:.{decimals}f}"}


def z_score(values: ArrayLike, reference: Reference) -> float:
    mean, error = mean_and_error(values)
    expected, expected_error = reference
    return (mean - expected) / math.hypot(error, expected_error)


class References:
    """Compares our means with an independent program's, and remembers how far they were."""

    def __init__(self) -> None:
        self.scores: list[float] = []

    def compare(self, values: ArrayLike, reference: Reference) -> Row:
        """The columns `reference`, `reference_se` and `z`."""
        self.scores.append(score := z_score(values, reference))
        expected, its_error = reference
        return {"reference": str(expected), "reference_se": str(its_error), "z": f"{score:+.1f}"}

    def exit_if_far(self) -> None:
        worst = np.abs(self.scores).max()
        if not worst <= 4:
            sys.exit(f"a mean is {worst:.1f} combined standard errors from its reference")


def lost_true_mdp(runs: xarray.Dataset) -> Row:
    """The column of that name, which is 0% or 100% only if it is exactly that."""
    share = float(runs["left_confidence_set"].mean(skipna=False))
    if 0 < share < 1:
        share = min(max(share, 0.01), 0.99)
    return {"lost_true_mdp": "" if math.isnan(share) else f"{share:.0%}"}


def draw_mean(axes: Axes, steps: ArrayLike, curves: ArrayLike, label: str) -> None:
    """Draw the mean of [run, time] curves, with a band of two standard errors."""
    curves = np.asarray(curves)
    mean = curves.mean(0)
    error = curves.std(0, ddof=1) / np.sqrt(len(curves))
    axes.plot(steps, mean, label=label)
    axes.fill_between(steps, mean - 2 * error, mean + 2 * error, alpha=0.2, lw=0)
    axes.set(xlabel="time step", xmargin=0)
    axes.locator_params("x", nbins=5)
    axes.grid(alpha=0.3)
    axes.legend()
