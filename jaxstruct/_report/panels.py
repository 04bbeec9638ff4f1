"""Lays a study out as panels, with a line for each algorithm."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from jaxstruct._core import InputError
from jaxstruct._families import FAMILIES
from jaxstruct._io.results import study_of
from jaxstruct._report.report import new_figure, printed, shown
from jaxstruct._runtime.family import Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import DataArray, Dataset

_ANY_PLOT = Plot("")
_MOST_PANELS = 24
_DASHES, _MARKERS = ("-", "--", "-.", ":"), "osD^vP*X<>h"


class Style(TypedDict, total=False):
    color: str
    ls: str
    marker: str
    markevery: tuple[float, float]
    label: str | None


def whole(data: object) -> Dataset:
    """Check a dataset of runs, and restore its axis of algorithms if that was selected away."""
    from xarray import Dataset

    if isinstance(data, Dataset) and "run" in data.dims:
        for subject in (x.subject for x in FAMILIES if x.subject in data.coords):
            return data if subject in data.dims else data.expand_dims(subject)
    raise InputError("data must be results with runs, as from sweep or load_results")


def style(index: int) -> Style:
    """No two of 40 lines have both the same colour and the same dashes or marker."""
    return {
        "color": f"C{index % 10}",
        "ls": _DASHES[index // 10 % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def lines_of(values: DataArray, axes: list[str]) -> list[tuple[str, dict[str, int]]]:
    """Return the label and the position of each combination of some axes."""
    named = [axis for axis in axes if values.sizes[axis] > 1] or axes[:1]
    places = (dict(zip(axes, x, strict=True)) for x in np.ndindex(*(values.sizes[x] for x in axes)))
    return [
        (", ".join(shown(values[x].values.tolist()[place[x]]) for x in named), place)
        for place in places
    ]


class Panel(NamedTuple):
    axes: Axes
    place: dict[str, int]
    kind: Plot


class Panels:
    """A figure with a panel of each kind for each combination of `settings` that has results.

    Panels of one kind and one environment share their y axis.
    """

    def __init__(
        self,
        values: DataArray,
        settings: list[str],
        kinds: Sequence[Plot] = (_ANY_PLOT,),
        size: tuple[float, float] = (4, 3.1),
    ) -> None:
        places = [
            dict(zip(settings, x, strict=True))
            for x in np.ndindex(*(values.sizes[x] for x in settings))
        ]
        wanted = list(
            itertools.product(
                [x for x in places if values.isel(x).notnull().any()] or places[:1], kinds
            )
        )
        count, self._wanted = min(len(wanted), _MOST_PANELS), len(wanted)
        columns = 2 if count == 4 else min(count, 3 if count <= 12 else 4)
        rows, self._values = math.ceil(count / columns), values
        self.figure = new_figure(3 + size[0] * columns, 1.2 + size[1] * rows)
        self.each: list[Panel] = []
        firsts: dict[tuple[int | None, Plot], Axes] = {}
        for number, (place, kind) in enumerate(wanted[:count], 1):
            group = place.get("env"), kind
            axes = self.figure.add_subplot(rows, columns, number, sharey=firsts.get(group))
            firsts.setdefault(group, axes)
            titles = [self._title(name, index) for name, index in place.items()]
            axes.set_title(
                ", ".join(filter(None, [kind.title, *titles])),
                parse_math=False,
                fontsize=10,
            )
            self.each.append(Panel(axes, place, kind))

    def _title(self, name: str, index: int) -> str:
        value = shown(self._values[name].values.tolist()[index])
        return (
            value
            if name in ("env", *(x.subject for x in FAMILIES))
            else f"{printed(name)} = {value}"
        )

    def add_legend(self) -> None:
        figure = self.figure
        lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
        lines = {label: line for label, line in lines.items() if not label.startswith("_child")}
        columns = max(1, int(figure.get_figwidth() / (1 + 0.08 * max(map(len, lines), default=0))))
        figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(lines) / columns))
        legend = figure.legend(
            lines.values(),
            lines,
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            handlelength=3,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)

    def titled(self, data: Dataset, what: str) -> Figure:
        env = study_of(data).get("env")
        heading = f"{env}: {what}" if isinstance(env, str) else what[0].upper() + what[1:]
        if len(self.each) < self._wanted:
            heading += f"; {len(self.each)} of {self._wanted} panels, see plot --select"
        self.figure.suptitle(heading, parse_math=False, fontsize=11)
        return self.figure
