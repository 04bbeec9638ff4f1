"""Curves with confidence bands."""

import json

import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import stdtrit

from jaxstruct._app.store import standard_error


def draw_bands(axes: Axes, curves: xarray.DataArray) -> None:
    """Draw [name, run, time] curves as means with Student's 95% interval for the mean."""
    means = curves.astype(float).mean("run")
    margins = stdtrit(curves.sizes["run"] - 1, 0.975) * standard_error(curves)
    for name, mean, margin in zip(curves[curves.dims[0]].values, means, margins, strict=True):
        (line,) = axes.plot(curves["time"], mean, label=str(name))
        axes.fill_between(
            curves["time"], mean - margin, mean + margin, color=line.get_color(), alpha=0.2, lw=0
        )
    axes.set_xlabel("time step")
    axes.margins(x=0)
    axes.grid(alpha=0.3)


def regret_figure(data: xarray.Dataset) -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    draw_bands(axes, data["regret"])
    name = json.loads(data.attrs["study"])["env"]
    axes.set_title(f"{name}: mean of {data.sizes['run']} runs, 95% bands", parse_math=False)
    axes.set_ylabel("regret")
    axes.legend()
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
        error.set_yscale("log", nonpositive="mask")
    figure.legend(handles=error.lines, loc="outside right center")
    agents = json.loads(data.attrs["study"])["agents"]
    figure.suptitle(f"{agents:,} agents: mean of {data.sizes['run']} runs, 95% bands")
    return figure


def bench_figure(data: xarray.Dataset) -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, study = figure.subplots(), json.loads(data.attrs["study"])
    for name, speeds in zip(study["learner"], data["steps_per_second"], strict=True):
        axes.loglog(data["runs"], speeds, "o-", label=name)
    axes.set_title(f"{study['device']}; {study['schedule']} schedule", parse_math=False)
    axes.set(xlabel="runs in the batch", ylabel="steps a second")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    return figure
