"""The record that says how one command's results are summarised, printed and drawn."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Report(NamedTuple):
    """Each function takes the dataset. `as_text` and `as_json` also take its summary."""

    figure_file: str
    figure: Callable[[Any], Any]
    as_text: Callable[[Any, Any], str]
    as_json: Callable[[Any, Any], Any]
    summary: Callable[[Any], Any] = lambda data: data.to_dataframe()


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # slow to import, and most calls draw nothing

    return Figure(figsize=(width, height), layout="constrained")


def name_ticks(axis: Any, names: Any, **style: Any) -> None:
    """Label an axis with a coordinate's values, unless there are too many to read."""
    if names.size <= 60:
        axis.set_ticks(range(names.size), list(map(str, names.values)), parse_math=False, **style)
    axis.set_label_text(str(names.name))


def json_rows(summary: Any, fields: list[str]) -> dict:
    return {name: {x: json_number(row[x]) for x in fields} for name, row in summary.iterrows()}


def json_number(value: Any) -> float | None:
    """JSON has no NaN, so that becomes null."""
    return None if value != value else float(value)
