"""The reports of the `sensitivity` and `tune` commands."""

from typing import Any

import numpy as np
from tabulate import tabulate

from jaxstruct._gradients.expected import censoring
from jaxstruct._gradients.tuning import DELTA_WARNING
from jaxstruct._io.results import study_of
from jaxstruct._report.finals import colour_scale, draw_cells
from jaxstruct._report.panels import style
from jaxstruct._report.report import Report, new_figure, printed
from jaxstruct._report.summaries import student_margin
from jaxstruct._report.tables import with_error

TUNING_FIGURES = ("value", "value_se", "initial_value", "improvement_se")  # stored as attributes


def _measure(study: dict[str, Any]) -> str:
    return f"conv({study['epsilon']})" if study["measure"] == "conv" else printed(study["measure"])


def _heading(study: dict[str, Any]) -> str:
    worst = f" of the worst {study['tail']:.0%}" if study["tail"] < 1 else ""
    subject = f"{study['learner']} on {study['env']}"
    return f"{subject}: mean {_measure(study)}{worst}, {study['horizon']:,} steps"


def _sensitivity_as_json(data: Any, summary: Any) -> dict:
    return {"measure": study_of(data)["measure"], "grid": summary.reset_index().to_dict("records")}


def _sensitivity_as_text(data: Any, summary: Any) -> str:
    study, names = study_of(data), summary.index.names
    pairs = [("value", "se"), *((f"d_{name}", f"d_{name}_se") for name in names)]
    table = [
        [f"{row[name]:g}" for name in names] + [with_error(row[x], row[se]) for x, se in pairs]
        for row in summary.reset_index().to_dict("records")
    ]
    headers = [*names, study["measure"], *(f"d / d {name}" for name in names)]
    note = ""
    if "censored" in summary and summary["censored"].any():
        table = [[*row, f"{x:.1%}"] for row, x in zip(table, summary["censored"], strict=True)]
        headers.append("censored")
        note = f"\nNote: at worst, {censoring(summary['censored'].max())}."
    text = tabulate(table, headers, disable_numparse=True, stralign="right")
    return (
        f"{_heading(study)}\n\n{text}\n\n"
        f"± is one standard error over {study['runs']:,} runs. A derivative is the mean slope over "
        f"± {study['width']:g} on the parameter's logarithmic scale.{note}"
    )


def _sensitivity_figure(data: Any) -> Any:
    """The result against each parameter, with 95% bands and tangents; for two, a heat map too."""
    study, names = study_of(data), [str(name) for name in data["value"].dims]
    count = 2 * len(names) - 1
    figure = new_figure(1 + 3.7 * count, 3.6)
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=False):
        others = [other for other in names if other != name]
        for index, value in enumerate(data[others[0]].values if others else [None]):
            curve = data.sel({others[0]: value}) if others else data
            _draw_with_tangents(
                axes,
                curve,
                name,
                study["runs"],
                label=f"{value:g}" if others else None,
                **style(index),
            )
        axes.set(xlabel=printed(name), ylabel=_measure(study))
        axes.grid(alpha=0.3)
        if others:
            axes.legend(title=printed(others[0]), fontsize=8, title_fontsize=9)
    if len(names) == 2:
        panels[1].sharey(panels[0])
        draw_cells(panels[2], data["value"], colour_scale(data["value"].values))
    figure.suptitle(_heading(study), parse_math=False, fontsize=11)
    figure.supxlabel(
        f"Means of {study['runs']:,} runs, with 95% bands. Thick strokes are the derivatives.",
        fontsize=8,
    )
    return figure


def _draw_with_tangents(axes: Any, curve: Any, name: str, runs: int, **look: Any) -> None:
    x, y, slope = (curve[field].values for field in (name, "value", f"d_{name}"))
    margin = student_margin(curve["se"].values, runs)
    axes.plot(x, y, lw=0.8, ms=4, **look)
    axes.fill_between(x, y - margin, y + margin, color=look["color"], alpha=0.2, lw=0)
    is_log = x.min() > 0 and x.max() > 3 * x.min()
    stretch = np.ptp(np.log(x) if is_log else x) or abs(x[0]) or 1
    reach = np.outer([-0.05, 0.05], np.full(x.size, stretch))
    ends, rise = (x * np.exp(reach), slope * x * reach) if is_log else (x + reach, slope * reach)
    axes.plot(ends, y + rise, color=look["color"], lw=2.2)
    axes.set_xscale("log" if is_log else "linear")
    axes.set_xticks(x, [f"{value:g}" for value in x])
    axes.minorticks_off()


def _tuning_as_json(data: Any, summary: Any) -> dict:
    tuned = {name: float(data[name][-1]) for name in study_of(data)["bounds"]}
    raised = "delta" in data and data["delta"][-1] > data["delta"][0]
    figures = {name: data.attrs[name] for name in TUNING_FIGURES}
    figures |= {"censored": data.attrs["censored"]} if "censored" in data.attrs else {}
    return {"parameters": tuned, **figures, "warning": DELTA_WARNING if raised else None}


def _tuning_as_text(data: Any, summary: Any) -> str:
    study, report = study_of(data), _tuning_as_json(data, summary)
    lines = [_heading(study), ""]
    lines += [f"{name}: {study[name]:g} -> {x:.4g}" for name, x in report["parameters"].items()]
    before, after = report["initial_value"], with_error(report["value"], report["value_se"])
    gained = with_error(before - report["value"], report["improvement_se"])
    lines.append(
        f"On {4 * study['runs']:,} fresh seeds: {before:,.6g} -> {after}, better by {gained}."
    )
    if report["warning"]:
        lines.append(f"Note: {report['warning']}.")
    if report.get("censored"):
        lines.append(f"Note: {censoring(report['censored'])}.")
    return "\n".join(lines)


def _tuning_figure(data: Any) -> Any:
    figure, study = new_figure(1 + 3.5 * len(data), 3.3), study_of(data)
    for axes, (name, path) in zip(figure.subplots(1, len(data)), data.items(), strict=True):
        if name == "value":
            axes.plot(data["step"][:-1], path[:-1], ".-", lw=0.8, label="on each step's seeds")
            ends = [data.attrs["initial_value"], data.attrs["value"]]
            axes.plot(data["step"][[0, -1]], ends, "D", color="black", ms=5, label="on fresh seeds")
            axes.legend(fontsize=8)
        else:
            axes.plot(data["step"], path, ".-", lw=0.8)
            axes.set_title(f"{float(path[0]):.3g} → {float(path[-1]):.3g}", fontsize=10)
            axes.set_yscale("log" if 0 < 10 * path.min() < path.max() else "linear")
        axes.set(xlabel="step", ylabel=_measure(study) if name == "value" else printed(name))
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    figure.suptitle(_heading(study), parse_math=False, fontsize=11)
    return figure


SENSITIVITY = Report(
    "sensitivity.png", _sensitivity_figure, _sensitivity_as_text, _sensitivity_as_json
)
TUNING = Report("tuning.png", _tuning_figure, _tuning_as_text, _tuning_as_json)
