"""Figures of results with runs: means over runs, with confidence bands."""

import itertools
import math
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import stdtrit

from jaxstruct._app import catalog, summaries
from jaxstruct._app.store import study_of

_MOST_PANELS = 24
_DASHES = ("-", "--", "-.")


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "ls": _DASHES[index // 10 % len(_DASHES)]}


def _steps(curves: Any) -> np.ndarray:
    return curves["steps" if "steps" in curves.coords else "time"].values


def draw_bands(axes: Axes, curves: xarray.DataArray, against: str | None = None) -> None:
    """Draw [name, run, x] curves as means with Student's 95% interval for the mean."""
    means = curves.astype(float).mean("run")
    margins = stdtrit(curves.sizes["run"] - 1, 0.975) * summaries.standard_error(curves)
    for index, (mean, margin) in enumerate(zip(means, margins, strict=True)):
        x, style = _steps(mean) if against is None else mean[against].values, _style(index)
        label = str(mean[curves.dims[0]].item())
        axes.plot(x, mean, label=label, marker="" if against is None else "o", ms=4, **style)
        axes.fill_between(x, mean - margin, mean + margin, color=style["color"], alpha=0.2, lw=0)
    axes.set_xlabel(against or "time step")
    axes.margins(x=0 if against is None else 0.05)
    axes.grid(alpha=0.3)
    if against is None:
        axes.locator_params("x", nbins=5)


def _draw_bounds(axes: Axes, panel: xarray.Dataset, subject: str) -> None:
    for index in range(panel.sizes[subject]):
        own = panel.isel({subject: index})
        curves = [("upper_bound", f"{own[subject].item()}: upper bound", _style(index)["color"])]
        if index == 0:
            curves += [
                ("lower_bound", "lower bound for the worst instance of this size", "black"),
                ("gap_bound", "lower bound for this instance, as T grows", "grey"),
            ]
        for name, label, colour in curves:
            if name in own and np.isfinite(own[name]).any():
                axes.plot(_steps(own), own[name], ":", color=colour, label=label)


def _legend(figure: Figure) -> None:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    # Matplotlib drops a label that starts with an underscore, so the texts are set afterwards.
    columns = max(1, int(figure.get_figwidth() / (0.8 + 0.08 * max(len(str(x)) for x in lines))))
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(lines) / columns))
    legend = figure.legend(
        lines.values(),
        map(str, range(len(lines))),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
    )
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=label, parse_math=False)


def sweep_figure(
    data: xarray.Dataset, measure: str | None = None, against: str | None = None, log: bool = False
) -> Figure:
    """A line for each algorithm, and a panel for each combination of the other settings."""
    subject, (name, final) = summaries.subject_of(data), summaries.final(data, measure)
    settings = [str(dim) for dim in final.dims if dim not in (subject, "run")]
    if against is not None and against not in settings:
        raise catalog.unknown("axis", against, settings)
    if against is None and "time" not in getattr(data.get(name), "dims", ()):
        raise catalog.unknown(
            "curve",
            name,
            [str(n) for n in data if data[n].dims[-2:] == ("run", "time")],
            "; or add --against",
        )
    others = [dim for dim in settings if dim != against]
    places = list(itertools.product(*(range(data.sizes[dim]) for dim in others)))
    shown = places[:_MOST_PANELS]
    columns = 2 if len(shown) == 4 else min(len(shown), 3 if len(shown) <= 12 else 4)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(3 + 4 * columns, 1.2 + 3.1 * rows), layout="constrained")
    with_bounds = against is None and name.endswith("regret") and name != "simple_regret"
    with_bounds &= any(str(variable).endswith("_bound") for variable in data)
    for number, place in enumerate(shown, 1):
        axes, index = (
            figure.add_subplot(rows, columns, number),
            dict(zip(others, place, strict=True)),
        )
        panel = data.isel(index)
        curves = panel[name] if against is None else final.isel(index)
        if against is not None and data[against].dtype.kind in "if":
            curves = curves.sortby(against)
            if 0 < 20 * data[against].min() < data[against].max():
                axes.set_xscale("log")
        draw_bands(axes, curves.transpose(subject, "run", ...), against)
        if with_bounds:
            _draw_bounds(axes, panel, subject)
        if log or with_bounds:
            axes.set_yscale("log")
        title = [f"{dim} = " * (dim != "env") + str(panel[dim].item()) for dim in others]
        axes.set_title(", ".join(title), parse_math=False, fontsize=10)
        axes.set_ylabel(name.replace("_", " "))
    _legend(figure)
    env = study_of(data).get("env")
    cut = f"; {len(shown)} of {len(places)} panels, see plot --select" * (len(shown) < len(places))
    heading = f"{env}: mean" if isinstance(env, str) else "Mean"
    figure.suptitle(f"{heading} of {data.sizes['run']:,} runs, 95% bands{cut}", parse_math=False)
    return figure


def colme_figure(data: xarray.Dataset) -> Figure:
    """Figure 4.1 of Asadi (2022)."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    precision, error = figure.subplots(1, 2)
    draw_bands(precision, data["precision"])
    draw_bands(error, data["error"])
    precision.set(title="Class estimation", ylabel="precision")
    error.set(title="Mean estimation", ylabel="error")
    if (data["error"] > 0).all():
        error.set_yscale("log")
    figure.legend(handles=error.lines, loc="outside right center")
    agents = study_of(data)["agents"]
    figure.suptitle(f"{agents:,} agents: mean of {data.sizes['run']} runs, 95% bands")
    return figure
