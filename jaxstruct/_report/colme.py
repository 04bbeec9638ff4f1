"""The reports of the `colme` command: on simulated agents, and on a user's own samples."""

from typing import Any

from tabulate import tabulate

from jaxstruct._colme.simulate import EPSILONS
from jaxstruct._io.results import study_of
from jaxstruct._report import curves, summaries, tables
from jaxstruct._report.report import Report, json_rows, name_ticks, new_figure
from jaxstruct._study.grid import TIMINGS

_PEERS_SHOWN = 12  # in a row of the table


def _summary(data: Any) -> Any:
    table = data[list(TIMINGS)]
    table["final_error"] = data["error"].isel(time=-1, drop=True).astype(float).mean("run")
    for epsilon in EPSILONS:
        at = data[["conv", "conv_sd", "unsettled"]].sel(epsilon=epsilon, drop=True).astype(float)
        table[f"conv_{epsilon}"] = at["conv"].mean("run")
        table[f"se_{epsilon}"] = summaries.standard_error(at["conv"])
        table[f"sd_{epsilon}"] = ((at["conv_sd"] ** 2).mean("run") + at["conv"].var("run")) ** 0.5
        table[f"unsettled_{epsilon}"] = at["unsettled"].mean("run")
    spread = summaries.statistics(summaries.final(data, "error")[1]).drop_vars("mean")
    return table.to_dataframe().join(spread.to_dataframe().add_prefix("final_error_"))


def _as_json(data: Any, summary: Any) -> dict:
    fields = [*(f"conv_{epsilon}" for epsilon in EPSILONS), "final_error", *TIMINGS]
    return {"variants": json_rows(summary, fields)}


def _as_text(data: Any, summary: Any) -> str:
    headers = ["variant", *(h for e in EPSILONS for h in (f"conv({e})", "unsettled"))]
    headers, rows = [*headers, "final error", "seconds"], []
    for name, row in summary.iterrows():
        rows.append([name])
        for e in EPSILONS:
            mean, spread, unsettled = (row[f"{x}_{e}"] for x in ("conv", "sd", "unsettled"))
            rows[-1] += [f"{mean:,.1f} ± {spread:,.1f}", f"{unsettled:.0%}"]
        rows[-1] += [f"{row['final_error']:.2g}", f"{row['seconds']:.2f}"]
    return (
        f"{tabulate(rows, headers, disable_numparse=True, colalign=['left'] + ['right'] * 6)}\n\n"
        "conv(e): the step from which an agent's error stays within e, as mean ± s.d. over agents "
        "and runs.\nAn agent still unsettled at the horizon counts as one step past it."
    )


def _named_peers(data: Any) -> list[list[str]]:
    rows = data["is_peer"].values.reshape(-1, data.sizes["peer"])
    return [data["peer"].values[row].tolist() for row in rows]


def _estimates(data: Any, most: int | None = None) -> Any:
    table = data[["estimate", "local_mean"]].to_dataframe(["variant", "agent"])
    table["peers"] = [tables.abridged(peers, most, ", ") for peers in _named_peers(data)]
    return table


def _estimates_as_text(data: Any, summary: Any) -> str:
    return tables.plain(_estimates(data, _PEERS_SHOWN), "text", digits=6)


def _estimates_as_json(data: Any, summary: Any) -> dict:
    found: dict[str, dict] = {}
    rows = summary["estimate"].items()
    for ((variant, agent), estimate), peers in zip(rows, _named_peers(data), strict=True):
        found.setdefault(variant, {})[agent] = {"estimate": float(estimate), "peers": peers}
    return {"variants": found}


def _estimates_figure(data: Any) -> Any:
    figure = new_figure(8, 4.5)
    axes, data = figure.subplots(), data.sortby("local_mean")
    axes.plot(data["local_mean"].values, "k_", label="its own mean")
    for name, estimates in zip(data["variant"].values, data["estimate"].values, strict=True):
        axes.plot(estimates, "o", ms=4, label=name)
    name_ticks(axes.xaxis, data["agent"], rotation=90)
    axes.set_ylabel("estimate")
    axes.set_title(study_of(data)["data"], parse_math=False)
    axes.legend()
    return figure


COLME = Report("colme.png", curves.study_figure, _as_text, _as_json, _summary)
SAMPLES = Report(
    "estimates.png", _estimates_figure, _estimates_as_text, _estimates_as_json, _estimates
)
