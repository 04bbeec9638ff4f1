"""The helpers that the experiments share."""

import argparse
from pathlib import Path

import numpy as np
import xarray
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from tabulate import tabulate

import jaxstruct as js


def arguments(description: str | None, runs: int | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("results/experiments"))
    if runs is not None:
        parser.add_argument("--runs", type=int, default=runs)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def study(name: str, out: Path, bounds: bool = False) -> xarray.Dataset:
    """Run or resume one of this folder's study files."""
    return js.sweep(Path(__file__).with_name(f"{name}.toml"), out / name, bounds=bounds)


def mean_and_error(values: ArrayLike) -> tuple[float, float]:
    values = np.asarray(values, float)
    return values.mean(), values.std(ddof=1) / np.sqrt(values.size)


def report(path: Path, rows: list[list[str]], headers: list[str]) -> None:
    table = tabulate(rows, headers, tablefmt="github", disable_numparse=True)
    path.write_text(table + "\n", encoding="utf-8")
    print(table)


def draw_means(axes: Axes, curves: xarray.DataArray) -> None:
    """Draw [line, run, time] curves as means, with bands of two standard errors."""
    for own in curves:
        mean, error = own.mean("run"), own.std("run", ddof=1) / own.sizes["run"] ** 0.5
        steps = own["steps" if "steps" in own.coords else "time"]
        axes.plot(steps, mean, label=own[curves.dims[0]].item())
        axes.fill_between(steps, mean - 2 * error, mean + 2 * error, alpha=0.2, lw=0)
    axes.set(xlabel="time step", xmargin=0)
    axes.locator_params("x", nbins=5)
    axes.grid(alpha=0.3)
