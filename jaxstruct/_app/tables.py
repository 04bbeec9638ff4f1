"""Tables for terminals and papers. Labels are shown as they are, never read as markup."""

import math
import re
from typing import Any

from tabulate import tabulate

from jaxstruct._app import catalog, store, summaries

STYLES = {"text": "simple", "markdown": "pipe", "latex": "latex_booktabs"}
CAVEAT = (
    "c-ucrl's radius has no coverage guarantee, and much of its lead is narrowness, not structure:"
    "\ncompare with ucrl2-l at a radius scale of 0.2."
)


def render(rows: list[list[str]], headers: list[str], style: str, is_text: list[bool]) -> str:
    if style == "markdown":
        headers, *rows = [
            [re.sub(r"([\\`*|<>$&~]|(?<!\w)_|_(?!\w)|\](?=[(\[]))", r"\\\1", cell) for cell in row]
            for row in (headers, *rows)
        ]
    aligned = ["left" if flag else "right" for flag in is_text]
    text = tabulate(rows, headers, STYLES[style], disable_numparse=True, colalign=aligned)
    if style == "latex":  # a row must not begin with what the last one's \\ would take as its own
        text = re.sub(r"(?m)^( +)([\[*])", r"\1{}\2", text.replace("|", r"\textbar{}"))
    return text


def number(value: Any, digits: int = 3) -> str:
    if isinstance(value, str | bool):
        return str(value)
    if not math.isfinite(value):
        return "-" if math.isnan(value) else str(value)
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def _share(value: float) -> str:
    """Rounded, but never to all or nothing unless it is."""
    if math.isnan(value):
        return "-"
    return f"{min(max(value, 0.01), 0.99) if 0 < value < 1 else value:.0%}"


def _with_interval(value: float, low: float, high: float) -> str:
    return number(value) + ("" if math.isnan(low) else f" [{number(low)}, {number(high)}]")


def _label(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def abridged(words: list[str], most: int | None, separator: str = " ") -> str:
    rest = len(words) - len(words[:most])
    return separator.join(words[:most]) + (f" and {rest:,} more" if rest else "")


def plain(table: Any, style: str, digits: int = 4) -> str:
    """Any pandas table."""
    flat = table.reset_index()
    rows = [[number(cell, digits) for cell in row] for row in flat.itertuples(index=False)]
    return render(rows, list(flat), style, [isinstance(cell, str) for cell in flat.iloc[0]])


def report(
    data: Any,
    style: str,
    measure: str | None = None,
    baseline: str | None = None,
    columns: str | None = None,
) -> str:
    """The summary of results with runs, under a caption. `columns` spreads one axis across."""
    summary = summaries.summarize(data, measure=measure, baseline=baseline)
    subject, (name, _) = summaries.subject_of(data), summaries.final(data, measure)
    baseline = baseline or str(data[subject].values[0])
    lost = summary.get("share_left_confidence_set")
    runs = store.study_of(data)["runs"]
    caption = f"Final {name.replace('_', ' ')}" + (
        "" if isinstance(runs, list) else f" of {runs:,} runs"
    )
    cells = summary[[]].copy()
    if columns is None:
        cells["mean [95% interval]"] = list(
            map(_with_interval, *summary[["mean", "low", "high"]].T.values)
        )
    else:
        cells["mean"] = summary["mean"].map(number)
    cells["median"], cells["95th percentile"] = (
        summary["median"].map(number),
        summary["p95"].map(number),
    )
    if lost is not None:
        cells["lost true MDP"] = lost.map(_share)
    if columns is not None:
        caption += ": " + " / ".join(cells)
        cells = _spread(cells.agg(" / ".join, axis=1), columns)
    else:
        for extra in ("simple_regret", "conv_0.1", "conv_0.01"):
            if extra in summary:
                cells[extra.replace("_", " ")] = summary[extra].map(number)
        if data.sizes[subject] > 1:
            paired = summary[["difference", "difference_low", "difference_high"]].T.values
            cells[f"minus {baseline}"] = list(map(_with_interval, *paired))
            cells["below it"] = summary["share_below_baseline"].map(_share)
            cells.iloc[cells.index.get_level_values(subject) == baseline, -2:] = ""
            caption += "; the last two columns compare runs on the same seed"
    rows = [list(map(_label, row)) for row in cells.reset_index().itertuples(index=False)]
    headers = [*map(str, cells.index.names), *map(_label, cells)]
    table = render(rows, headers, style, [i < cells.index.nlevels for i in range(len(headers))])
    return f"% {caption}.\n{table}" if style == "latex" else f"{caption}.\n\n{table}"


def _spread(cells: Any, axis: str) -> Any:
    others = [name for name in cells.index.names if name != axis]
    if axis not in cells.index.names or not others:
        raise catalog.unknown(
            "axis to spread", axis, cells.index.names[: len(cells.index.names) * bool(others)]
        )
    order = cells.index.droplevel(axis).unique(), cells.index.unique(axis)
    return cells.unstack(axis).loc[order]


def warnings(data: Any) -> list[str]:
    """What a reader of these learners' figures should know."""
    if "learner" not in data.dims:
        return []
    totals = data[["cap_hits", "episodes"]].sum(set(data["episodes"].dims) - {"learner"})
    shares = (totals["cap_hits"] / totals["episodes"]).to_series()
    found = [
        f"{name}: planning stopped at its sweep cap in {number(100 * share)}% of the episodes."
        for name, share in shares[shares > 0].items()
    ]
    entries = store.study_of(data)["learner"]
    names = [entry["name"] if isinstance(entry, dict) else entry for entry in entries]
    return ["\n".join(found)] * bool(found) + [CAVEAT] * ("c-ucrl" in names)
