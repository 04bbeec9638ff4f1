"""Draws the pictures of the tutorials and the ideas: `python -m docs.pictures.draw`."""

import contextlib
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

import jaxstruct as js

RANK_COLOURS = ["#0072b2", "#e69f00", "#009e73"]
OWN, KEPT, DROPPED = "black", "#0072b2", "#b0b0b0"


def pooling(rng: np.random.Generator, samples: int = 40) -> Figure:
    """Three equivalent pairs of RiverSwim, each with its own samples, and their pooled profile."""
    rows = np.asarray(js.envs.river_swim(7).dense(), float)[:, 1]
    states = [1, 3, 5]
    figure, axes = plt.subplot_mosaic(
        [[f"row {state}", f"sorted {state}", "pooled"] for state in states],
        width_ratios=[2, 1, 1.6],
        figsize=(8.5, 3.8),
        layout="constrained",
    )
    ranks, profiles = [1, 2, 3], []
    for state in states:
        row = rows[state] / rows[state].sum()
        successors = np.argsort(-row)[:3]
        profiles.append(rng.multinomial(samples, row)[successors] / samples)
        for name, places in ((f"row {state}", successors), (f"sorted {state}", ranks)):
            axes[name].bar(places, profiles[-1], color=RANK_COLOURS)
            axes[name].bar(places, row[successors], fill=False)
        axes[f"row {state}"].set(xlim=(-0.6, 6.6), ylabel=f"State {state}")
    axes["pooled"].bar(ranks, np.mean(profiles, axis=0), color=RANK_COLOURS)
    axes["pooled"].bar(ranks, row[successors], fill=False, label="True probability")
    axes["pooled"].legend(frameon=False)

    for name, panel in axes.items():
        panel.set(ylim=(0, 0.75), yticks=[0, 0.5], xticks=range(7) if "row" in name else ranks)
    axes["row 1"].set_title(f"Swimming right, {samples} times from each state")
    axes["sorted 1"].set_title("By rank")
    axes["pooled"].set(title=f"Pooled: {len(states) * samples} samples", xlabel="Rank")
    axes["row 5"].set_xlabel("Next state")
    axes["sorted 5"].set_xlabel("Rank")
    return figure


def intervals(rng: np.random.Generator, sigma: float = 0.5) -> Figure:
    """Whom one of twelve agents keeps in its class, as everybody's samples grow."""
    means = np.repeat([0.2, 0.4, 0.8], 4)
    samples = rng.normal(means, sigma, (4000, means.size))
    figure, axes = plt.subplots(1, 3, sharey=True, figsize=(8.5, 3), layout="constrained")
    for panel, count in zip(axes, [40, 400, 4000], strict=True):
        local = samples[:count].mean(0)
        radius = float(js.colme.radius(count, sigma=sigma, delta=0.001, n_agents=means.size))
        is_kept = abs(local - local[0]) <= 2 * radius
        colours = [OWN, *np.where(is_kept[1:], KEPT, DROPPED)]
        panel.axhspan(local[0] - radius, local[0] + radius, color=OWN, alpha=0.08, linewidth=0)
        for agent, colour in enumerate(colours):
            panel.errorbar(agent, local[agent], radius, fmt="o", color=colour, markersize=4)
        panel.set(
            title=f"{count:,} samples: {is_kept.sum() - 1} peers kept",
            xticks=[1.5, 5.5, 9.5],
            xticklabels=["0.2", "0.4", "0.8"],
            xlabel="Agents, by their true mean",
        )
    axes[0].set_ylabel("Local mean and its interval")
    return figure


def follow(page: str) -> None:
    """Run a tutorial in this folder, where it saves its figure."""
    text = (Path(__file__).parents[1] / page).read_text("utf-8")
    with contextlib.chdir(Path(__file__).parent):
        blocks = re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)
        exec("".join(blocks), {"__name__": __name__})


if __name__ == "__main__":
    follow("tutorial.md")
    follow("tutorial-colme.md")
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    plt.rcParams["axes.titlesize"] = "medium"
    for name, draw in (("c-ucrl", pooling), ("colme", intervals)):
        draw(np.random.default_rng(0)).savefig(Path(__file__).with_name(f"{name}.png"), dpi=110)
