"""The record that says how one command's results are summarised, printed and drawn."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxstruct._report.fonts import with_fonts

_SYMBOLS = {"delta": "δ", "alpha": "α", "sigma": "σ", "eta": "η", "epsilon": "ε"}
_SYMBOLS |= {"n_states": "states", "n_actions": "actions", "pseudo_regret": "pseudo-regret"}


class Report(NamedTuple):
    """Each function takes the dataset. `as_text` and `as_json` also take its summary."""

    figure_file: str
    figure: Callable[[Any], Any]
    as_text: Callable[[Any, Any], str]
    as_json: Callable[[Any, Any], Any]
    summary: Callable[[Any], Any] = lambda data: data.to_dataframe()

    def draw(self, data: Any) -> Any:
        return with_fonts(self.figure(data))


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # slow to import, and most calls draw nothing

    return Figure(figsize=(width, height), layout="constrained")


def printed(name: str) -> str:
    """Return the name of a setting or a measure as a figure shows it."""
    return _SYMBOLS.get(name.removeprefix("env."), name.replace("_", " "))


def shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def name_ticks(axis: Any, names: Any, **style: Any) -> None:
    """Label an axis with a coordinate's values, unless there are too many to read."""
    if names.size <= 60:
        axis.set_ticks(
            range(names.size), list(map(shown, names.values.tolist())), parse_math=False, **style
        )
    axis.set_label_text(printed(str(names.name)))


def json_rows(summary: Any, fields: list[str]) -> dict:
    return {name: {x: json_number(row[x]) for x in fields} for name, row in summary.iterrows()}


def json_number(value: Any) -> float | None:
    """JSON has no NaN, so that becomes null."""
    return None if value != value else float(value)
