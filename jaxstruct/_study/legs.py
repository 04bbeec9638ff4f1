"""Makes a cell's runs in legs, and stores their states between those.

So a long run survives a kill, and a study that keeps its final states can go on to a later horizon.
"""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstruct._io.checkpoints import read_archive, write_archive
from jaxstruct._mdp.engine.legs import Leg
from jaxstruct._mdp.engine.results import Snapshot
from jaxstruct._runtime import Job, Simulator
from jaxstruct._runtime.batch import Batch, is_parallel, size_in_bytes, spans_of, usable_cores

STATES = "states"  # the folder
_STATE_VERSION = 1  # raise it if the arrays of a state change their meaning but not their shapes
_FIRST_LEG, _SHORT_SECONDS = 2**20, 2.0  # a leg that took less is followed by a longer one
_GROUP_BYTES = 2**28
_PARTIAL = "-partial.npz"  # ends the name of a file that is deleted once its runs have finished


class Legs:
    """The stored states of one cell's runs."""

    def __init__(self, folder: Path, name: str, job: Job, keeps: bool) -> None:
        self._path, self._name, self._job, self._keeps = folder / STATES, name, job, keeps
        self._times = np.asarray(job.request.times)
        self._horizon = int(self._times[-1])

    def _files(self) -> list[Path]:
        return sorted(self._path.glob(f"{self._name}-*.npz"))

    @property
    def are_needed(self) -> bool:
        can_resume = hasattr(self._job.request, "leg")
        return can_resume and (self._keeps or self._horizon > 2 * _FIRST_LEG or bool(self._files()))

    def _with_leg(self, until: int, start: Snapshot | None = None, runs: Any = None) -> Job:
        leg = jax.device_put(Leg(until=jnp.int32(until), start=start, runs=runs))
        return self._job._replace(request=dataclasses.replace(self._job.request, leg=leg))

    def _latest(self, form: Snapshot) -> dict[int, tuple[int, Path, int]]:
        """Return the time, the file and the row of each run's latest usable state."""
        latest: dict[int, tuple[int, Path, int]] = {}
        shapes = [(x.shape, x.dtype) for x in form.arrays]
        for file in self._files():
            if not (stored := read_archive(file)) or stored["version"] != _STATE_VERSION:
                continue
            if [(x.shape[1:], x.dtype) for x in _arrays(stored)] != shapes:
                continue
            lacking = np.setdiff1d(self._times, stored["times"]).min(initial=self._horizon + 1)
            for row, (run, reached) in enumerate(zip(stored["run"], stored["time"], strict=True)):
                if lacking > reached > latest.get(run, (0,))[0]:
                    latest[run] = reached, file, row
        if not latest and self._files():
            warnings.warn(
                "the kept states cannot be used, so these runs start afresh; they need the same "
                "earlier checkpoints, as a horizon that is a multiple of theirs has",
                stacklevel=1,
            )
        return latest

    def _start(self, form: Snapshot, runs: np.ndarray, latest: dict) -> Snapshot:
        start = jax.tree.map(lambda x: np.zeros((runs.size, *x.shape), x.dtype), form)
        found: list[Any] = [
            (row, *latest[run][1:]) for row, run in enumerate(runs) if run in latest
        ]
        for file in {file for _, file, _ in found}:
            here, there = np.transpose(
                [(row, its_row) for row, own, its_row in found if own == file]
            )
            if not (stored := read_archive(file)):
                continue
            places = np.searchsorted(stored["times"], self._times).clip(
                max=stored["times"].size - 1
            )
            arrays = stored["time"], stored["stamp"], stored["curves"][:, places], *_arrays(stored)
            for into, array in zip(
                (start.time, start.stamp, start.curves, *start.arrays), arrays, strict=True
            ):
                into[here] = array[there]
        return start

    def results(
        self, simulator: Simulator, schedule: str, runs: np.ndarray, check: Callable[[], object]
    ) -> Iterator[tuple[np.ndarray, Any, float]]:
        """Yield groups of runs, their results and the time spent compiling. Store each at once."""
        form = jax.eval_shape(simulator.program(False), *self._with_leg(1)).state
        is_long = self._horizon > 2 * _FIRST_LEG
        most = 16 * usable_cores() if is_long and not is_parallel(schedule) else 4096
        size = max(1, min(runs.size, most, _GROUP_BYTES // size_in_bytes(form)))
        latest, batch, length = self._latest(form), None, _FIRST_LEG if is_long else self._horizon
        for group in np.split(runs.astype(np.int32), range(size, runs.size, size)):
            padded = np.pad(group, (0, size - group.size), "edge")  # so that one program serves all
            state, until, compiling = self._start(form, padded, latest), 0, 0.0
            ending = ".npz" if self._keeps else _PARTIAL
            file = self._path / f"{self._name}-{self._horizon}-{group[0]}{ending}"
            while until < self._horizon:
                until = min(max(until, int(state.time.min())) + length, self._horizon)
                job = self._with_leg(until, state, padded)
                compiling -= time.monotonic()
                batch = batch or Batch(simulator.work(job, schedule), size)
                compiling += (began := time.monotonic())
                parts = sorted(
                    batch.on(job).chunks(spans_of(group), check), key=lambda x: x[0].start
                )
                results = jax.tree.map(lambda *x: np.concatenate(x), *(part for _, part in parts))
                state = jax.tree.map(itemgetter(np.searchsorted(group, padded)), results.state)
                if until < self._horizon or self._keeps:
                    self._write(file, group, results.state)
                length *= (
                    4 if time.monotonic() - began < _SHORT_SECONDS and length < self._horizon else 1
                )
            yield group, results, compiling
            for run in () if self._keeps else group:  # an earlier try may have had other groups
                file.with_name(f"{self._name}-{self._horizon}-{run}{_PARTIAL}").unlink(
                    missing_ok=True
                )
        with contextlib.suppress(OSError):
            self._path.rmdir()

    def _write(self, file: Path, runs: np.ndarray, state: Snapshot) -> None:
        arrays = {f"array_{number}": x for number, x in enumerate(state.arrays)}
        own = {name: getattr(state, name) for name in ("time", "stamp", "curves")}
        self._path.mkdir(exist_ok=True)
        write_archive(
            file, {"version": _STATE_VERSION, "run": runs, "times": self._times, **own, **arrays}
        )


def _arrays(stored: dict[str, np.ndarray]) -> list[np.ndarray]:
    return [x for name, x in stored.items() if name.startswith("array_")]
