"""Draws the means over runs of a study's curves, with confidence bands."""

import itertools
import math
from typing import Any

import numpy as np

from jaxstruct._core.names import unknown
from jaxstruct._io.results import study_of
from jaxstruct._report import summaries
from jaxstruct._report.report import name_ticks, new_figure
from jaxstruct._runtime.family import Plot

_MOST_PANELS = 24
_DASHES = ("-", "--", "-.")


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "ls": _DASHES[index // 10 % len(_DASHES)]}


def _steps(curves: Any) -> np.ndarray:
    return curves["steps" if "steps" in curves.coords else "time"].values


def draw_bands(axes: Any, curves: Any, against: str | None = None) -> None:
    """Draw [name, run, x] curves as means with Student's 95% interval for the mean."""
    means = curves.astype(float).mean("run")
    margins = summaries.student_margin(summaries.standard_error(curves), curves.sizes["run"])
    is_text = against is not None and curves[against].dtype.kind not in "biuf"
    for index, (mean, margin) in enumerate(zip(means, margins, strict=True)):
        x, style = _steps(mean) if against is None else mean[against].values, _style(index)
        label = str(mean[curves.dims[0]].item())
        x = np.arange(x.size) if is_text else x
        axes.plot(x, mean, label=label, marker="" if against is None else "o", ms=4, **style)
        axes.fill_between(x, mean - margin, mean + margin, color=style["color"], alpha=0.2, lw=0)
    if is_text:
        name_ticks(axes.xaxis, curves[against])
    axes.set_xlabel(against or "time step")
    axes.margins(x=0 if against is None else 0.05)
    axes.grid(alpha=0.3)
    if against is None:
        axes.locator_params("x", nbins=5)


def _draw_bounds(axes: Any, panel: Any, subject: str) -> None:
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


def _legend(figure: Any) -> None:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    columns = max(1, int(figure.get_figwidth() / (0.8 + 0.08 * max(map(len, lines)))))
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(lines) / columns))
    style = {"loc": "outside lower center", "ncols": columns, "frameon": False}
    for text in figure.legend(lines.values(), lines, **style).get_texts():
        text.set_parse_math(False)


def study_figure(
    data: Any, measure: str | None = None, against: str | None = None, log: bool = False
) -> Any:
    """Draw a line for each algorithm, and a panel for each combination of the other settings.

    By default each setting gets the panels of its family's `plots`. With `against`, the final
    value is drawn against that setting instead of time.
    """
    family, (name, final) = summaries.family_of(data), summaries.final(data, measure)
    settings = [str(dim) for dim in final.dims if dim not in (family.subject, "run")]
    if against is not None and against not in settings:
        raise unknown("axis", against, settings)
    curves = [str(other) for other in data if data[other].dims[-2:] == ("run", "time")]
    if against is None and name not in curves:
        raise unknown("curve", name, curves, "; or add --against")
    plots = [Plot(name)] if measure or against else [x for x in family.plots if x.variable in data]
    others = [dim for dim in settings if dim != against]
    places = itertools.product(*(range(data.sizes[dim]) for dim in others))
    panels = [(dict(zip(others, x, strict=True)), plot) for x in places for plot in plots]
    shown = panels[:_MOST_PANELS]
    columns = 2 if len(shown) == 4 else min(len(shown), 3 if len(shown) <= 12 else 4)
    rows = math.ceil(len(shown) / columns)
    figure = new_figure(3 + 4 * columns, 1.2 + 3.1 * rows)
    has_bounds = any(str(variable).endswith("_bound") for variable in data)
    for number, (index, plot) in enumerate(shown, 1):
        with_bounds = (
            has_bounds and against is None and plot.variable in ("regret", "pseudo_regret")
        )
        axes, panel = figure.add_subplot(rows, columns, number), data.isel(index)
        values = panel[plot.variable] if against is None else final.isel(index)
        if against is not None and data[against].dtype.kind in "if":
            values = values.sortby(against)
            if 0 < 20 * data[against].min() < data[against].max():
                axes.set_xscale("log")
        draw_bands(axes, values.transpose(family.subject, "run", ...), against)
        if with_bounds:
            _draw_bounds(axes, panel, family.subject)
        if log or with_bounds or (plot.log and (values > 0).all()):
            axes.set_yscale("log")
        title = [f"{'' if dim == 'env' else dim + ' = '}{panel[dim].item()}" for dim in others]
        axes.set_title(", ".join(filter(None, [plot.title, *title])), parse_math=False, fontsize=10)
        axes.set_ylabel(plot.variable.replace("_", " "))
    _legend(figure)
    env = study_of(data).get("env")
    heading = f"{env}: mean" if isinstance(env, str) else "Mean"
    heading += f" of {data.sizes['run']:,} runs, 95% bands"
    if len(shown) < len(panels):
        heading += f"; {len(shown)} of {len(panels)} panels, see plot --select"
    figure.suptitle(heading, parse_math=False)
    return figure
