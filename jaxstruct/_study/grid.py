"""Fills the cells of a study with runs, and makes only those that are not on disk already."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxstruct._core import InputError
from jaxstruct._io.checkpoints import Checkpoint, Piece, read_pieces
from jaxstruct._io.folders import ADVICE, Folder
from jaxstruct._io.records import changed
from jaxstruct._runtime import Simulator
from jaxstruct._runtime.batch import Batch, check_results, is_parallel, spans_of
from jaxstruct._runtime.family import Variable
from jaxstruct._study.expansion import Expansion
from jaxstruct._study.growth import Growth
from jaxstruct._study.legs import Legs
from jaxstruct._study.processes import Processes

TIMINGS = ("seconds", "compile_seconds")
_REPLAYED = 5  # stored runs of a cell
_RESERVED = "run time steps mean se low high median difference"  # by axes and summary columns


class Grid:
    """The runs of all the cells of a study. A cell that stands in several places runs once."""

    def __init__(
        self, expansion: Expansion, schedule: str, while_compiling: Callable[[], object]
    ) -> None:
        study, cells = expansion.study, expansion.cells
        self._expansion, self._family, self._cells = expansion, study.family, cells
        self._schedule, self._while_compiling = schedule, while_compiling
        self._axes = {key: len(values) for key, values in study.axes.items()}
        self._runs = int(np.max(study.runs))
        firsts: dict[int, int] = {}
        self._first = np.array([firsts.setdefault(id(cell), i) for i, cell in enumerate(cells)])
        self._distinct = list(firsts.values())
        self._variables = {
            name: variable._replace(dtype=variable.dtype or jnp.result_type(float))
            for name, variable in study.family.studies.variables.items()
            if variable.needs is None or any(variable.needs in cell.records for cell in cells)
        }
        # A shorter axis, such as one of fewer classes, is padded.
        self._sizes = {axis: max(cell.sizes[axis] for cell in cells) for axis in cells[0].sizes}
        self._sizes["time"] = cells[0].job.request.times.size
        taken = {*_RESERVED.split(), *self._sizes, *self._variables, *cells[0].constants}
        taken -= {"n_states", "n_actions"}  # an axis of that name stands for the constant
        for key in taken & self._axes.keys():
            raise InputError(f"{key} cannot vary, as the results use that name; rename it")
        entries = sum(math.prod(self._shape(name)) for name in self._variables)
        check_results(jnp.result_type(float).itemsize * len(cells) * self._runs * entries)

    def _shape(self, name: str) -> list[int]:
        return [self._sizes[axis] for axis in self._variables[name].axes]

    def fill(
        self, folder: Folder | None, growth: Growth, processes: Processes, quiet: bool
    ) -> None:
        """Make the missing runs. Afterwards, the leading process holds all of them."""
        size = len(self._cells), self._runs
        self._done, self._seconds = np.zeros(size, bool), np.zeros((len(TIMINGS), size[0]))
        self._arrays = {
            name: np.full((*size, *self._shape(name)), _blank(variable), variable.dtype)
            for name, variable in self._variables.items()
        }
        self._checkpoint, self._legs = Checkpoint(folder.unfinished) if folder else None, {}
        if folder:
            keeps = "states" in self._expansion.study.fixed.get("keep", ())
            legs = {
                x: Legs(folder.path, growth.state_name(x), self._cells[x].job, keeps)
                for x in self._distinct
            }
            self._legs = {number: x for number, x in legs.items() if x.are_needed}
        with processes.together():
            if folder and processes.leads:
                self._read_stored(folder)
                for name, numbers in sorted(self._unproved(folder).items()):
                    self._replay(name, numbers, folder)
                folder.begin()
        with processes.together():
            if folder and not processes.leads:
                folder.check(joining=True)
                self._read_stored(folder)
        with processes.together():
            self._make_missing(processes, quiet or not processes.leads)
        if folder and processes.leads and processes.count > 1:
            for number, piece in read_pieces(folder.unfinished):
                self._put(number, piece)
            self._make_missing(Processes(), quiet=True)  # any piece that was lost

    def _read_stored(self, folder: Folder) -> None:
        for source in folder.sources:
            cells = source.overlap.cells if source.overlap else {x: [x] for x in self._distinct}
            axes = source.overlap.axes if source.overlap else self._axes
            pieces = read_pieces(source.path)
            if source.data is not None:
                pieces = ((number, self._piece(source.data, axes, number)) for number in cells)
            for there, piece in pieces:
                for number in cells.get(there, ()):
                    self._put(number, piece)

    def _piece(self, data: Any, axes: dict[str, int], number: int) -> Piece:
        place = dict(zip(axes, np.unravel_index(number, tuple(axes.values())), strict=True))
        own = data.isel(place, missing_dims="ignore")
        piece = {name: own[name].values for name in (*self._variables, *TIMINGS) if name in own}
        return {"run": np.arange(data.sizes["run"]), **piece}

    def _unproved(self, folder: Folder) -> dict[str, set[int]]:
        found: dict[str, set[int]] = {}
        for name in folder.unproved:
            cells = set(map(id, self._expansion.cells_of[name]))
            found[name] = {number for number in self._distinct if id(self._cells[number]) in cells}
        for overlap in filter(None, (source.overlap for source in folder.sources)):
            for name, numbers in overlap.unproved.items():
                found.setdefault(name, set()).update(numbers)
        return found

    def _replay(self, name: str, numbers: set[int], folder: Folder) -> None:
        """Refuse some cells' stored runs, unless most of a few of them come out the same again.

        This is for inputs that no stored hash can vouch for, such as programs that other libraries
        traced. Their rounding may change a run or two.
        """
        # Unlike the regret, this is not moved by the last digit of the gain.
        main = "pseudo_regret" if "pseudo_regret" in self._arrays else next(iter(self._arrays))
        for number in sorted(numbers):
            runs, same = np.flatnonzero(self._done[number])[:_REPLAYED], 0
            if not runs.size:
                continue
            work = self._simulator(number).work(self._cells[number].job, "sequential")
            for lanes, results in Batch(work, runs.size).chunks(range(x, x + 1) for x in runs):
                again = self._variables[main].read(results)[0]
                before = self._arrays[main][number, lanes.start]
                same += np.allclose(again, before, 0, 1e-3 * np.nanmax(abs(before)), equal_nan=True)
            if 2 * same <= runs.size:
                cause = changed(name, is_code=name.startswith(self._family.subject))
                raise InputError(f"{folder.path} holds other results: {cause}, or {ADVICE}")

    def _simulator(self, number: int) -> Simulator:
        return self._expansion.simulators[id(self._cells[number])]

    def _put(self, number: int, piece: Piece) -> None:
        main, array = next(iter(self._arrays.items()))
        if main in piece and piece[main].dtype != array.dtype:  # some stored studies omit x64
            raise InputError(
                f"the stored runs are in {piece[main].dtype}, and these would be in {array.dtype}; "
                "change JAX_ENABLE_X64 back, or choose another --out folder"
            )
        wanted = piece["run"] < self._runs  # another form of the study may have had more
        runs = piece["run"][wanted]
        if self._done[number, runs].all():
            return
        for name in self._arrays.keys() & piece.keys():
            into = self._arrays[name][number]
            corner: Any = tuple(map(slice, map(min, piece[name].shape[1:], into.shape[1:])))
            into[(runs, *corner)] = piece[name][(wanted, *corner)]
        share = np.sum(~self._done[number, runs]) / wanted.size
        self._seconds[:, number] += [share * np.sum(piece.get(name, 0)) for name in TIMINGS]
        self._done[number, runs] = True

    def _make_missing(self, processes: Processes, quiet: bool) -> None:
        shares = {}
        for turn, number in enumerate(self._distinct):
            missing = np.array_split(np.flatnonzero(~self._done[number]), processes.count)
            shares[number] = missing[(processes.rank + turn) % processes.count]
        found, wanted = int(self._done.sum()) // processes.count, sum(map(len, shares.values()))
        options: dict = {"initial": found, "unit": "run", "smoothing": 0, "disable": quiet}
        with tqdm(total=found + wanted, **options) as bar:
            for numbers in self._batches([n for n, runs in shares.items() if runs.size]):
                make = self._make_in_legs if numbers[0] in self._legs else self._make
                try:
                    make({number: shares[number] for number in numbers}, bar, processes)
                finally:
                    if self._checkpoint:
                        self._checkpoint.flush()  # the next compilation takes seconds

    def _batches(self, numbers: list[int]) -> list[list[int]]:
        """Group the cells that can be vectorised together, since a wide batch is faster."""
        if not is_parallel(self._schedule):
            return [[number] for number in numbers]
        groups: dict[Any, list[int]] = {}
        for number in numbers:
            kind = self._simulator(number), self._cells[number].job.signature()
            groups.setdefault(number if number in self._legs else kind, []).append(number)
        return list(groups.values())

    def _make(self, shares: dict[int, np.ndarray], bar: tqdm, processes: Processes) -> None:
        """Make the runs that `shares` lists for each of some cells, as one batch."""
        numbers, began = list(shares), time.perf_counter()
        label = self._expansion.labels[id(self._cells[numbers[0]])]
        label += f" and {len(numbers) - 1} more" if len(numbers) > 1 else ""
        bar.set_description(f"{label} (compiling)")
        jobs, runs = [self._cells[n].job for n in numbers], np.concatenate(list(shares.values()))
        if is_parallel(self._schedule):
            owners = np.repeat(np.arange(len(jobs)), [own.size for own in shares.values()])
            work, spans = (
                self._simulator(numbers[0]).joint_work(jobs, owners, runs),
                [range(runs.size)],
            )
        else:
            spans = spans_of(runs)
            work = self._simulator(numbers[0]).work(jobs[0], self._schedule)
            owners, runs = np.zeros(self._runs, int), np.arange(self._runs)
        batch = Batch(work, runs.size, self._while_compiling)
        bar.set_description(label, refresh=False)
        last = time.perf_counter()
        compiling = last - began
        for lanes, results in batch.chunks(spans, processes.check_peers):
            now, chunk = time.perf_counter(), slice(lanes.start, lanes.stop)
            arrays = self._read(results) | {"run": runs[chunk]}
            for owner in np.unique(owners[chunk]):
                own = owners[chunk] == owner
                piece = {name: array[own] for name, array in arrays.items()}
                self._store(numbers[owner], piece, own.mean() * np.array([now - last, compiling]))
            last, compiling = now, 0.0
            bar.update(len(lanes))

    def _make_in_legs(self, shares: dict[int, np.ndarray], bar: tqdm, processes: Processes) -> None:
        ((number, runs),), last = shares.items(), time.perf_counter()
        bar.set_description(self._expansion.labels[id(self._cells[number])])
        arguments = self._simulator(number), self._schedule, runs, processes.check_peers
        for group, results, compiling in self._legs[number].results(*arguments):
            began, last = last, time.perf_counter()
            self._store(
                number,
                self._read(results) | {"run": group.astype(int)},
                np.array([last - began - compiling, compiling]),
            )
            assert self._checkpoint
            self._checkpoint.flush()
            bar.update(group.size)

    def _read(self, results: Any) -> Piece:
        return {
            name: np.asarray(values, variable.dtype)
            for name, variable in self._variables.items()
            if (values := variable.read(results)) is not None
        }

    def _store(self, number: int, piece: Piece, seconds: np.ndarray) -> None:
        piece |= dict(zip(TIMINGS, seconds[:, None], strict=True))
        self._put(number, piece)
        if self._checkpoint:
            self._checkpoint.add(number, piece)

    def _over_axes(self, by_cell: Any, *axes: str) -> tuple[list[str], np.ndarray]:
        """Reshape an array whose first axis is the cell to a variable of a dataset."""
        array = np.asarray(by_cell)[self._first]
        return [*self._axes, *axes], array.reshape(*self._axes.values(), *array.shape[1:])

    def variables(self) -> dict[str, Any]:
        return {
            name: self._over_axes(array, "run", *self._variables[name].axes)
            for name, array in self._arrays.items()
        }

    def bounds(self) -> dict[str, Any]:
        """Return the regret bounds. They need no run and can be refused, so call this first."""
        find, once = self._family.studies.bounds, self._expansion.once
        curves = {i: find(self._cells[i].job, once) if find else {} for i in self._distinct}
        blank = np.full(self._sizes["time"], np.nan)
        return {
            name: self._over_axes([curves[i].get(name, blank) for i in self._first], "time")
            for name in sorted({name for own in curves.values() for name in own})
        }

    def timings(self) -> dict[str, Any]:
        return dict(zip(TIMINGS, map(self._over_axes, self._seconds), strict=True))

    def constants(self) -> dict[str, Any]:
        return {
            name: self._over_axes([cell.constants[name] for cell in self._cells])
            for name in self._cells[0].constants
            if name not in self._axes
        }

    def coordinates(self) -> dict[str, Any]:
        """`time` labels its axis if all cells share it. If not, `steps` holds each cell's own."""
        times = np.stack([cell.job.request.times for cell in self._cells])
        shared = (times == times[0]).all()
        clock = {"time": times[0]} if shared else {"steps": self._over_axes(times, "time")}
        return {"run": np.arange(self._runs), **clock, **self._family.studies.coordinates}


def _blank(variable: Variable) -> float:
    return np.nan if np.issubdtype(variable.dtype, np.floating) else variable.blank
