"""The league of league.toml: its figure for the manual, and the shorter one for the README."""

import dataclasses
import tomllib
from pathlib import Path

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import jaxstruct as js
from experiments.common import arguments, study

COLOURS = {"told nothing, or the coordinates": "C0", "told the classes": "C1"}
FEW = [
    "ucrl2-l",
    "c-ucrl",
    "frontier",
    "frontier, lean 0.1",
    "c-frontier-moves",
    "c-frontier-known, by transitions",
]


def is_told(learner: str) -> bool:
    return "-known" in learner or "-classes" in learner


def draw_final(axes: Axes, final: xarray.Dataset) -> None:
    """A row for each learner: the median, the mean, and a bar up to the 95th percentile."""
    for row, learner in enumerate(final["learner"].values):
        own, colour = final.sel(learner=learner), list(COLOURS.values())[is_told(learner)]
        axes.plot([own["median"], own["tail"]], [row, row], color=colour, lw=3, alpha=0.45)
        axes.plot(own["median"], row, "o", color=colour)
        axes.plot(own["mean"], row, "|", color="black", ms=9)
    axes.set(xscale="log", title=final["env"].item(), xlabel="final pseudo-regret")
    axes.tick_params("x", which="minor", labelbottom=False)
    axes.grid(alpha=0.3)


def final_regrets(data: xarray.Dataset) -> xarray.Dataset:
    final = data["pseudo_regret"].isel(time=-1).drop_sel(learner="optimal")  # whose is 0
    tail = final.quantile(0.95, "run").drop_vars("quantile")
    return xarray.Dataset({"mean": final.mean("run"), "median": final.median("run"), "tail": tail})


def league_figure(final: xarray.Dataset) -> Figure:
    figure = Figure(figsize=(13, 14), layout="constrained")
    *panels, spare = figure.subplots(3, 4, sharey=True).flat
    for axes, env in zip(panels, final["env"].values, strict=True):
        draw_final(axes, final.sel(env=env))
    panels[0].set_yticks(range(final.sizes["learner"]), final["learner"].values)
    panels[0].invert_yaxis()
    keys = [Line2D([], [], color=x, marker="o", lw=3, label=name) for name, x in COLOURS.items()]
    keys.append(Line2D([], [], color="black", marker="|", ms=9, lw=0, label="mean"))
    spare.set_axis_off()
    spare.legend(handles=keys, loc="center", frameon=False, title="median to 95th percentile")
    return figure


def readme_figure(data: xarray.Dataset) -> Figure:
    curves = data["pseudo_regret"].sel(env="queue-30", learner=FEW)
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    axes, heights = figure.subplots(), {}
    for index, own in enumerate(curves):
        low, median, high = np.quantile(own, [0.25, 0.5, 0.75], axis=0)
        style = "--" if is_told(FEW[index]) else "-"
        axes.plot(own["steps"], median, style, color=f"C{index}")
        axes.fill_between(own["steps"], low, high, color=f"C{index}", alpha=0.15, lw=0)
        heights[index] = median[-1]
    height = 0.0
    for index in sorted(heights, key=heights.__getitem__):  # from the bottom, without overlap
        height = max(heights[index], 1.5 * height)
        label = "told the classes of transitions" if is_told(FEW[index]) else FEW[index]
        place = {"transform": axes.get_yaxis_transform(), "va": "center"}
        axes.text(1.01, height, label, color=f"C{index}", **place)
    axes.set(yscale="log", xlabel="time step", ylabel="pseudo-regret", xmargin=0)
    axes.set_title(f"A queue of 30: median and quartiles of {data.sizes['run']} runs")
    axes.locator_params("x", nbins=4)
    axes.grid(alpha=0.3)
    return figure


def meaningless_coordinates(out: Path) -> xarray.Dataset:
    """Compare learned moves with no pooling, where the coordinates say nothing of the dynamics."""
    places = np.random.default_rng(0).permutation(25)
    river = dataclasses.replace(js.envs.river_swim(25, ergodic=True), coordinates=places)
    envs = ["garnet-20x3", {"name": river, "label": "ergodic-riverswim-25, shuffled coordinates"}]
    settings = {"learner": ["frontier", "c-frontier-moves"], "horizon": 100_000, "runs": 200}
    return js.sweep({"env": envs, **settings}, out / "league-coordinates")


def main() -> None:
    out = arguments(__doc__).out
    data = study("league", out)
    # IMED-RL solves an MDP at every step, so it gets a tenth of the runs, and is not drawn.
    settings = tomllib.loads(Path(__file__).with_name("league.toml").read_text("utf-8"))
    js.sweep(settings | {"learner": "imed-rl", "runs": 20}, out / "league-imed")
    in_order = {"learner": "c-frontier-moves", "relabel": False}
    moves = js.sweep(settings | in_order, out / "league-moves")
    meaningless_coordinates(out)
    order = data["learner"].values.tolist()
    order.insert(order.index("c-frontier") + 1, "c-frontier-moves")
    both = [x[["pseudo_regret"]] for x in (data, moves)]
    data = xarray.concat(both, "learner", coords="minimal", compat="override").sel(learner=order)
    league_figure(final_regrets(data)).savefig(out / "league.png", dpi=100)
    readme_figure(data).savefig(out / "readme.png", dpi=100)


if __name__ == "__main__":
    main()
