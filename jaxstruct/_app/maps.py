"""Pictures of classes and of agents' estimates."""

from typing import Any

import numpy as np
import xarray
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jaxstruct._app.store import study_of

# One triangle per action, as (x, y) about a cell's centre: up, down, left, right.
_CORNERS = np.array([(-1, -1), (1, -1), (-1, 1), (1, 1), (0, 0)]) / 2
_TRIANGLES = _CORNERS[[(4, 0, 1), (4, 2, 3), (4, 0, 2), (4, 1, 3)]]
_MOST_NAMES = 60


def _colours(labels: np.ndarray) -> np.ndarray:
    """White for no class."""
    count = labels.max() + 1
    if count <= 20:
        palette = colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))
    else:
        palette = colormaps["turbo"](np.arange(count) * 0.618034 % 1)
    return np.vstack([palette, np.ones(4)])[labels]


def draw_grid(axes: Axes, cells: np.ndarray, labels: np.ndarray | None = None) -> None:
    """A grid world, and if given, the class of each cell's four actions."""
    kinds = (cells != "#").astype(int) + (cells == "G")
    axes.imshow(kinds, cmap=ListedColormap(["black", "white", "gold"]), vmin=0, vmax=2)
    axes.set_axis_off()
    if labels is not None:
        shapes = (np.argwhere(cells != "#")[:, None, None, ::-1] + _TRIANGLES).reshape(-1, 3, 2)
        axes.add_collection(PolyCollection(list(shapes), facecolors=list(_colours(labels.ravel()))))


def _name_ticks(axis: Axis, names: xarray.DataArray, **style: Any) -> None:
    if names.size <= _MOST_NAMES:
        axis.set_ticks(range(names.size), list(map(str, names.values)), parse_math=False, **style)
    axis.set_label_text(str(names.name))


def classes_figure(data: xarray.Dataset) -> Figure:
    labels, study, count = data["label"].values, study_of(data), data.sizes["class"]
    figure = Figure(figsize=(8, 6 if "map" in data.attrs else 4), layout="constrained")
    axes = figure.subplots()
    if "map" in data.attrs:
        draw_grid(axes, np.array([list(line) for line in data.attrs["map"].split("\n")]), labels)
    else:
        axes.imshow(_colours(labels.T), aspect="auto", interpolation="nearest")
        _name_ticks(axes.xaxis, data["state"], rotation=90)
        _name_ticks(axes.yaxis, data["action"])
    if count <= 20:
        patches = [
            Patch(color=c, label=f"class {i}") for i, c in enumerate(_colours(np.arange(count)))
        ]
        figure.legend(handles=patches, loc="outside right center")
    name = study.get("env") or study["log"]
    axes.set_title(f"{name}: {labels.size:,} pairs, {count:,} classes", parse_math=False)
    return figure


def estimates_figure(data: xarray.Dataset) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, data = figure.subplots(), data.sortby("local_mean")
    axes.plot(data["local_mean"].values, "k_", label="its own mean")
    for name, estimates in zip(data["variant"].values, data["estimate"].values, strict=True):
        axes.plot(estimates, "o", ms=4, label=name)
    _name_ticks(axes.xaxis, data["agent"], rotation=90)
    axes.set_ylabel("estimate")
    axes.set_title(study_of(data)["data"], parse_math=False)
    axes.legend()
    return figure
