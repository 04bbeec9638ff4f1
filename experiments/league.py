"""The league of league.toml: its figure for the manual, and the shorter one for the README."""

import tomllib
from pathlib import Path

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import jaxstruct as js
from experiments.common import arguments, study

TOLD = ("c-ucrl-classes", "c-ucrl-known", "c-ucrl3-known", "c-psrl-known", "c-frontier-known")
COLOURS = {"told nothing": "C0", "told the structure": "C1"}
FEW = ["ucrl2-l", "c-ucrl", "psrl, growth 0.25", "frontier", "c-ucrl-known", "c-frontier-known"]


def draw_final(axes: Axes, final: xarray.DataArray) -> None:
    """A row for each learner: the median, the mean, and the 5th to the 95th percentile."""
    for row, regrets in enumerate(final):
        colour = list(COLOURS.values())[regrets["learner"].item() in TOLD]
        low, median, high = np.quantile(regrets, [0.05, 0.5, 0.95])
        axes.plot([low, high], [row, row], color=colour, lw=3, alpha=0.45)
        axes.plot(median, row, "o", color=colour)
        axes.plot(regrets.mean(), row, "|", color="black", ms=9)
    axes.set(xscale="log", title=final["env"].item(), xlabel="final pseudo-regret")
    axes.grid(alpha=0.3)


def league_figure(data: xarray.Dataset) -> Figure:
    final = data["pseudo_regret"].isel(time=-1).drop_sel(learner="optimal")  # whose is 0
    figure = Figure(figsize=(13, 10), layout="constrained")
    panels = figure.subplots(2, 4, sharey=True)
    for axes, own in zip(panels.flat, final, strict=True):
        draw_final(axes, own)
    panels[0, 0].set_yticks(range(final.sizes["learner"]), final["learner"].values)
    panels[0, 0].invert_yaxis()
    keys = [Line2D([], [], color=x, marker="o", lw=3, label=name) for name, x in COLOURS.items()]
    keys.append(Line2D([], [], color="black", marker="|", ms=9, lw=0, label="mean"))
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Median and 5th to 95th percentile of {data.sizes['run']} runs")
    return figure


def readme_figure(data: xarray.Dataset) -> Figure:
    curves = data["pseudo_regret"].isel(env=0).sel(learner=FEW)
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    axes, heights = figure.subplots(), {}
    for index, own in enumerate(curves):
        low, median, high = np.quantile(own, [0.25, 0.5, 0.75], axis=0)
        style = "--" if own["learner"].item() in TOLD else "-"
        axes.plot(own["steps"], median, style, color=f"C{index}")
        axes.fill_between(own["steps"], low, high, color=f"C{index}", alpha=0.15, lw=0)
        heights[index] = median[-1]
    height = 0.0
    for index in sorted(heights, key=heights.__getitem__):  # from the bottom, without overlap
        height = max(heights[index], 1.5 * height)
        label = FEW[index] + (" (told the structure)" if FEW[index] in TOLD else "")
        place = {"transform": axes.get_yaxis_transform(), "va": "center"}
        axes.text(1.01, height, label, color=f"C{index}", **place)
    axes.set(yscale="log", xlabel="time step", ylabel="pseudo-regret", xmargin=0)
    axes.set_title(f"Ergodic RiverSwim-25: median and quartiles of {data.sizes['run']} runs")
    axes.locator_params("x", nbins=4)
    axes.grid(alpha=0.3)
    return figure


def main() -> None:
    out = arguments(__doc__).out
    data = study("league", out)
    # IMED-RL solves an MDP at every step, so it gets a tenth of the runs, and is not drawn.
    settings = tomllib.loads(Path(__file__).with_name("league.toml").read_text("utf-8"))
    js.sweep(settings | {"learner": "imed-rl", "runs": 20}, out / "league-imed")
    league_figure(data).savefig(out / "league.png", dpi=100)
    readme_figure(data).savefig(out / "readme.png", dpi=100)


if __name__ == "__main__":
    main()
