"""Figures from stored results and from runs. Each function returns a Matplotlib figure.

`data` is a result of `sweep` or `load_results`, or a selection from one. `measure` is by default
the regret, or for ColME the error. Settings that a figure does not show get a panel each.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxstruct._report import curves as _curves
from jaxstruct._report import finals as _finals
from jaxstruct._report.fonts import with_fonts as _with_fonts
from jaxstruct._report.maps import classes, merging, policy, visits
from jaxstruct._report.panels import whole as _whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from xarray import Dataset

__all__ = [
    "curves",
    "against",
    "heat_map",
    "distribution",
    "policy",
    "visits",
    "classes",
    "merging",
]


def curves(data: Dataset, *, measure: str | None = None, log: bool = False) -> Figure:
    """Each algorithm's mean against time, with Student's 95% interval."""
    return _with_fonts(_curves.study_figure(_whole(data), measure, log))


def against(data: Dataset, x: str, *, measure: str | None = None, log: bool = False) -> Figure:
    """The mean final value against a setting, a size, or the mean of another measure.

    Against `n_states`, `n_actions`, `horizon` or `agents` both axes are logarithmic, and the legend
    gives each line's least-squares slope, with a 95% bootstrap interval over runs. A line whose
    mean may be 0 gets none.
    """
    return _with_fonts(_curves.against_figure(_whole(data), x, measure, log))


def heat_map(
    data: Dataset, x: str, y: str, *, measure: str | None = None, log: bool = False
) -> Figure:
    """The mean final value for each pair of values of two settings, written in the cells."""
    return _with_fonts(_finals.heat_figure(_whole(data), x, y, measure, log))


def distribution(data: Dataset, *, measure: str | None = None, log: bool = False) -> Figure:
    """Every run's final value, with the median and the mean. It shows the runs that are stuck."""
    return _with_fonts(_finals.distribution_figure(_whole(data), measure, log))
