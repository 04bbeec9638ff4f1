"""Fill a grid of settings with runs, making only those that are not on disk already."""

import importlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxstruct._app import store
from jaxstruct._app.journal import Journal, Piece
from jaxstruct._app.team import Team
from jaxstruct._core.batch import Batch, Work, check_results
from jaxstruct._core.checks import InputError

TIMINGS = ("seconds", "compile_seconds")


class Variable(NamedTuple):
    """One run's share of a stored variable."""

    axes: dict[str, int]
    dtype: Any
    read: Callable[[Any], Any]  # from the engine's stacked results


class Cell(NamedTuple):
    """The runs of one setting."""

    label: str
    work: Work
    times: np.ndarray
    variables: dict[str, Variable]
    facts: dict[str, float]
    bounds: Callable[[], dict[str, np.ndarray]] = dict  # curves over `times`


class Grid:
    """`cells` in row-major order over `axes`. A cell that stands in several places runs once."""

    def __init__(self, axes: dict[str, int], cells: Sequence[Cell], runs: int) -> None:
        self._axes, self._cells, self._runs = axes, cells, runs
        firsts: dict[int, int] = {}
        self._home = np.array([firsts.setdefault(id(cell), i) for i, cell in enumerate(cells)])
        self._numbers = list(firsts.values())
        variables = [item for i in self._numbers for item in cells[i].variables.items()]
        self._variables = dict(variables)
        self._sizes: dict[str, int] = {}  # a shorter axis, such as fewer classes, is padded
        for axis, size in (item for _, variable in variables for item in variable.axes.items()):
            self._sizes[axis] = max(size, self._sizes.get(axis, 0))
        entries = sum(math.prod(self._shape(name)) for name in self._variables)
        check_results(np.dtype(variables[0][1].dtype).itemsize * len(cells) * runs * entries)

    def _shape(self, name: str) -> list[int]:
        return [self._sizes[axis] for axis in self._variables[name].axes]

    def fill(self, folder: store.Folder | None, team: Team, quiet: bool) -> None:
        """Afterwards, the leading process holds every run."""
        size = len(self._cells), self._runs
        self._done, self._times = np.zeros(size, bool), np.zeros((len(TIMINGS), size[0]))
        self._arrays = {
            name: np.full((*size, *self._shape(name)), _blank(variable.dtype), variable.dtype)
            for name, variable in self._variables.items()
        }
        journal = Journal(folder) if folder else None
        with team.step():
            if journal and team.leads:
                journal.begin()
        with team.step():
            if folder and journal:
                if not team.leads:
                    folder.check(joining=True)
                if not journal.has_begun():
                    raise InputError(f"{folder.path} must be one folder that all processes share")
                self._restore(folder.previous)
                self._read(journal)
        with team.step():
            try:
                self._make_missing(journal, team, quiet or not team.leads)
            finally:
                if journal:
                    journal.flush()
        if journal and team.leads and team.size > 1:
            self._read(journal)
            self._make_missing(journal, Team(shared=False), quiet=True)  # any piece that was lost

    def _restore(self, previous: Any) -> None:
        main, variable = next(iter(self._variables.items()))
        if previous is None or previous[main].dtype != variable.dtype:  # under another x64 setting
            return
        runs, shape = previous.sizes["run"], tuple(self._axes.values())
        for number in self._numbers:
            place = dict(zip(self._axes, np.unravel_index(number, shape), strict=True))
            own = previous.isel(place)
            piece = {name: own[name].values for name in self._variables}
            piece |= {name: own[name].values for name in TIMINGS if name in own}
            self._put(number, {"run": np.arange(runs), **piece})

    def _read(self, journal: Journal) -> None:
        for number, piece in journal.read():
            if not self._done[number, piece["run"]].all():
                self._put(number, piece)

    def _put(self, number: int, piece: Piece) -> None:
        for name in self._arrays.keys() & piece.keys():
            corner = tuple(slice(length) for length in piece[name].shape[1:])
            self._arrays[name][number][(piece["run"], *corner)] = piece[name]
        self._times[:, number] += [np.sum(piece.get(name, 0)) for name in TIMINGS]
        self._done[number, piece["run"]] = True

    def _make_missing(self, journal: Journal | None, team: Team, quiet: bool) -> None:
        shares = {}
        for turn, number in enumerate(self._numbers):
            missing = np.array_split(np.flatnonzero(~self._done[number]), team.size)
            shares[number] = missing[(team.rank + turn) % team.size]
        found, wanted = int(self._done.sum()) // team.size, sum(map(len, shares.values()))
        with tqdm(
            total=found + wanted, initial=found, unit="run", smoothing=0, disable=quiet
        ) as bar:
            for number, runs in shares.items():
                if runs.size:
                    self._make(number, runs, journal, bar)

    def _make(self, number: int, runs: np.ndarray, journal: Journal | None, bar: tqdm) -> None:
        cell, began = self._cells[number], time.perf_counter()
        bar.set_description(f"{cell.label} (compiling)")
        batch = Batch(cell.work, self._runs, lambda: _import_early(saving=journal is not None))
        bar.set_description(cell.label, refresh=False)
        last = time.perf_counter()
        compiling = last - began
        stretches = np.split(runs, np.flatnonzero(np.diff(runs) > 1) + 1)
        for lanes, results in batch.chunks(range(s[0], s[-1] + 1) for s in stretches):
            now = time.perf_counter()
            piece = {
                name: np.asarray(v.read(results), v.dtype) for name, v in cell.variables.items()
            }
            piece["run"] = np.array(lanes)
            piece |= dict(zip(TIMINGS, np.array([[now - last], [compiling]]), strict=True))
            last, compiling = now, 0.0
            self._put(number, piece)
            if journal:
                journal.add(number, piece)
            bar.update(len(lanes))
        if journal:
            journal.flush()  # the next compilation takes seconds

    def _laid_out(self, by_cell: Any, *axes: str) -> tuple[list[str], np.ndarray]:
        array = np.asarray(by_cell)
        return [*self._axes, *axes], array.reshape(*self._axes.values(), *array.shape[1:])

    def variables(self) -> dict[str, Any]:
        return {
            name: self._laid_out(array[self._home], "run", *self._variables[name].axes)
            for name, array in self._arrays.items()
        }

    def bounds(self) -> dict[str, Any]:
        """They need no run, and can be refused, so ask for them before `fill`."""
        curves = {number: self._cells[number].bounds() for number in self._numbers}
        blank = np.full(self._sizes["time"], np.nan)
        return {
            name: self._laid_out([curves[i].get(name, blank) for i in self._home], "time")
            for name in sorted({name for own in curves.values() for name in own})
        }

    def timings(self) -> dict[str, Any]:
        return {
            name: self._laid_out(row[self._home])
            for name, row in zip(TIMINGS, self._times, strict=True)
        }

    def facts(self) -> dict[str, Any]:
        names = self._cells[0].facts
        return {name: self._laid_out([cell.facts[name] for cell in self._cells]) for name in names}

    def coordinates(self) -> dict[str, Any]:
        """`time` labels its axis if all cells share it. If not, `steps` holds each cell's own."""
        times = np.stack([cell.times for cell in self._cells])
        clock = (
            {"time": times[0]}
            if (times == times[0]).all()
            else {"steps": self._laid_out(times, "time")}
        )
        return {"run": np.arange(self._runs), **clock}


def _import_early(saving: bool) -> None:
    """What the results will need takes seconds to import."""
    for module in ["xarray", *["h5netcdf", "h5py", "jaxstruct._app.curves"] * saving]:
        importlib.import_module(module)


def _blank(dtype: Any) -> float:
    return np.nan if np.issubdtype(dtype, np.floating) else 0
