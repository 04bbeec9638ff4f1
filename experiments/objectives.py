"""Draw discounted pooling, DeepSea's time to solve, and Bayesian regret on Garnet."""

from pathlib import Path

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.common import arguments, study


def draw_means(axes: Axes, x: np.ndarray, values: xarray.DataArray, **style: object) -> None:
    """Draw each learner's mean over runs, and shade from there up to the 95th percentile."""
    for index, own in enumerate(values.transpose("learner", "run", ...)):
        mean, tail = own.mean("run"), own.quantile(0.95, "run")
        axes.plot(x, mean, color=f"C{index}", label=own["learner"].item(), **style)
        axes.fill_between(x, mean, tail, color=f"C{index}", alpha=0.15, lw=0)
    axes.set_yscale("log")
    axes.grid(alpha=0.3)


def save(figure: Figure, title: str, data: xarray.Dataset, file: Path) -> None:
    figure.suptitle(f"{title}: mean of {data.sizes['run']} runs, shaded up to the 95th percentile")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    figure.savefig(file, dpi=100)


def curves(values: xarray.DataArray, across: str, label: str) -> Figure:
    figure = Figure(figsize=(2.2 + 3.1 * values.sizes[across], 3.4), layout="constrained")
    panels = figure.subplots(1, values.sizes[across], sharey=True)
    for axes, own in zip(panels, values.transpose(across, ...), strict=True):
        draw_means(axes, own["time"], own)
        name = own[across].item()
        axes.set(
            title=name if across == "env" else f"{across} {name}", xlabel="time step", xmargin=0
        )
        axes.locator_params("x", nbins=3)
    panels[0].set_ylabel(label)
    return figure


def deep_sea_figure(data: xarray.Dataset) -> Figure:
    figure, sizes = Figure(figsize=(8, 3.8), layout="constrained"), data["env"].values.astype(int)
    axes = figure.subplots()
    draw_means(axes, sizes, data["time_to_solve"], marker="o", ms=4)
    axes.axhline(data["time"].max(), color="black", ls=":", label="unsolved at the horizon")
    axes.set(xlabel="size", ylabel="steps to solve", xticks=sizes)
    return figure


def main() -> None:
    out = arguments(__doc__).out
    data = study("discounted", out)
    figure = curves(data["large_gaps"], "env", "steps with a gap above 0.01")
    save(figure, "Discount 0.99", data, out / "discounted.png")
    data = study("deep-sea", out)
    save(deep_sea_figure(data), "Episodic DeepSea", data, out / "deep-sea.png")
    data = study("garnet", out)
    figure = curves(data["pseudo_regret"].isel(env=0), "branching", "pseudo-regret")
    save(figure, "Garnet", data, out / "garnet.png")


if __name__ == "__main__":
    main()
