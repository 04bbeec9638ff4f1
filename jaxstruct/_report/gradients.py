"""The reports of the `sensitivity` and `tune` commands."""

from typing import Any

import numpy as np
from tabulate import tabulate

from jaxstruct._gradients.tuning import DELTA_WARNING
from jaxstruct._io.results import study_of
from jaxstruct._report.report import Report, new_figure
from jaxstruct._report.summaries import student_margin
from jaxstruct._report.tables import with_error

TUNING_FIGURES = ("value", "value_se", "initial_value", "improvement_se")  # stored as attributes


def _heading(study: dict[str, Any]) -> str:
    measure = f"conv({study['epsilon']})" if study["measure"] == "conv" else study["measure"]
    worst = f" of the worst {study['tail']:.0%}" if study["tail"] < 1 else ""
    return (
        f"{study['learner']} on {study['env']}: mean {measure}{worst}, {study['horizon']:,} steps"
    )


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
    text = tabulate(table, headers, disable_numparse=True, stralign="right")
    return (
        f"{_heading(study)}\n\n{text}\n\n"
        f"± is one standard error over {study['runs']:,} runs. A derivative is the mean slope over "
        f"± {study['width']:g} on the parameter's logarithmic scale."
    )


def _sensitivity_figure(data: Any) -> Any:
    """The result against each parameter, with 95% bands and tangents; for two, a heat map too."""
    study, names = study_of(data), [str(name) for name in data["value"].dims]
    count = 2 * len(names) - 1
    figure = new_figure(1.5 + 4.3 * count, 4.2)
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=False):
        others = [other for other in names if other != name]
        for value in data[others[0]].values if others else [None]:
            curve = data.sel({others[0]: value}) if others else data
            label = f"{others[0]} = {value:g}" if others else None
            _draw_with_tangents(axes, curve, name, label, study["runs"])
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
    figure.suptitle(_heading(study), parse_math=False)
    return figure


def _draw_with_tangents(axes: Any, curve: Any, name: str, label: str | None, runs: int) -> None:
    x, y, slope = (curve[field].values for field in (name, "value", f"d_{name}"))
    margin = student_margin(curve["se"].values, runs)
    (line,) = axes.plot(x, y, "o-", lw=0.8, ms=4, label=label)
    axes.fill_between(x, y - margin, y + margin, color=line.get_color(), alpha=0.2, lw=0)
    reach = np.outer([-0.15, 0.15], x if x.min() > 0 else 1 + x)
    axes.plot(x + reach, y + slope * reach, color=line.get_color(), lw=2)
    axes.set_xscale("log" if x.min() > 0 else "linear")
    axes.set_xticks(x, [f"{value:g}" for value in x])
    axes.minorticks_off()


def _tuning_as_json(data: Any, summary: Any) -> dict:
    tuned = {name: float(data[name][-1]) for name in study_of(data)["bounds"]}
    raised = "delta" in data and data["delta"][-1] > data["delta"][0]
    figures = {name: data.attrs[name] for name in TUNING_FIGURES}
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
    return "\n".join(lines)


def _tuning_figure(data: Any) -> Any:
    figure = new_figure(1 + 4 * len(data), 3.8)
    study = study_of(data)
    for axes, (name, path) in zip(figure.subplots(1, len(data)), data.items(), strict=True):
        axes.plot(data["step"], path, ".-")
        axes.set(xlabel="step", ylabel=study["measure"] if name == "value" else name)
    figure.suptitle(_heading(study), parse_math=False)
    return figure


SENSITIVITY = Report(
    "sensitivity.png", _sensitivity_figure, _sensitivity_as_text, _sensitivity_as_json
)
TUNING = Report("tuning.png", _tuning_figure, _tuning_as_text, _tuning_as_json)
