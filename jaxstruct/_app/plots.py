"""Figures of benchmarks, sensitivities and tuning."""

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import stdtrit

from jaxstruct._app.gradients import heading
from jaxstruct._app.store import study_of


def bench_figure(data: xarray.Dataset) -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, study = figure.subplots(), study_of(data)
    for name, speeds in zip(study["learner"], data["steps_per_second"], strict=True):
        axes.loglog(data["runs"], speeds, "o-", label=name)
    axes.set_title(f"{study['device']}; {study['schedule']} schedule", parse_math=False)
    axes.set(xlabel="runs in the batch", ylabel="steps a second")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    return figure


def sensitivity_figure(data: xarray.Dataset) -> Figure:
    """The result against each parameter, with 95% bands and tangents; for two, a heat map too."""
    study, names = study_of(data), [str(name) for name in data["value"].dims]
    count = 2 * len(names) - 1
    figure = Figure(figsize=(1.5 + 4.3 * count, 4.2), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=False):
        others = [other for other in names if other != name]
        for value in data[others[0]].values if others else [None]:
            curve = data.sel({others[0]: value}) if others else data
            label = f"{others[0]} = {value:g}" if others else None
            _draw_with_tangents(axes, curve, name, label, stdtrit(study["runs"] - 1, 0.975))
        axes.set(xlabel=name, ylabel=study["measure"])
        if others:
            axes.legend(fontsize=8)
    if len(names) == 2:
        figure.colorbar(
            panels[2].imshow(data["value"], origin="lower", aspect="auto"), label=study["measure"]
        )
        for axis, name in zip((panels[2].yaxis, panels[2].xaxis), names, strict=True):
            axis.set_ticks(range(data.sizes[name]), [f"{x:g}" for x in data[name].values])
            axis.set_label_text(name)
    figure.suptitle(heading(study), parse_math=False)
    return figure


def _draw_with_tangents(
    axes: Axes, curve: xarray.Dataset, name: str, label: str | None, t: float
) -> None:
    x, y, margin, slope = (
        a.values for a in (curve[name], curve["value"], t * curve["se"], curve[f"d_{name}"])
    )
    (line,) = axes.plot(x, y, "o-", lw=0.8, ms=4, label=label)
    axes.fill_between(x, y - margin, y + margin, color=line.get_color(), alpha=0.2, lw=0)
    reach = np.outer([-0.15, 0.15], x if x.min() > 0 else 1 + x)
    axes.plot(x + reach, y + slope * reach, color=line.get_color(), lw=2)
    axes.set_xscale("log" if x.min() > 0 else "linear")
    axes.set_xticks(x, [f"{value:g}" for value in x])
    axes.minorticks_off()


def tuning_figure(data: xarray.Dataset) -> Figure:
    figure = Figure(figsize=(1 + 4 * len(data), 3.8), layout="constrained")
    study = study_of(data)
    for axes, (name, path) in zip(figure.subplots(1, len(data)), data.items(), strict=True):
        axes.plot(data["step"], path, ".-")
        axes.set(xlabel="step", ylabel=study["measure"] if name == "value" else name)
    figure.suptitle(heading(study), parse_math=False)
    return figure
