"""The folder of a study: its results, its unfinished runs, and those of its earlier forms."""

import contextlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jaxstruct._core import InputError
from jaxstruct._io import checksums, records
from jaxstruct._io.files import as_csv, sync_folder, write_atomically, write_figure
from jaxstruct._io.results import (
    DATA_FILE,
    SUMMARY_FILE,
    UNFINISHED,
    attributes,
    check_format,
    read_results,
    with_precision,
)

if TYPE_CHECKING:
    import xarray

HEADER_FILE = "study.json"  # among the unfinished runs
EARLIER = "earlier"  # holds a numbered folder for each earlier form of the study
ADVICE = "choose another --out folder"


class Overlap(NamedTuple):
    """What another form of a study shares with this one."""

    cells: dict[int, list[int]]  # for a cell's number there, the numbers here
    axes: dict[str, int]  # its axes' sizes, over which those numbers run
    unproved: dict[str, list[int]]  # by what may have changed, the cells that a rerun must confirm
    is_covered: bool  # whether this form holds all of its runs


class Growth(Protocol):
    inputs: list[str]

    def overlap(self, attrs: dict[str, Any]) -> Overlap | None: ...


class Source(NamedTuple):
    """Stored runs that a study can use."""

    path: Path  # a results file, or a folder of unfinished runs
    attrs: dict[str, Any]
    data: "xarray.Dataset | None"
    overlap: Overlap | None  # None if they are of this very study


def _read_header(file: Path) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes())
    except ValueError:
        raise InputError(
            f"{file} is empty or damaged, so the runs beside it cannot be matched to a study; "
            f"restore it from a copy, or delete {file.parent} to compute them again"
        ) from None
    check_format(file, found)
    return found


class Folder:
    """The folder of one study. Creating this object only checks that nothing would be lost.

    The same study, with as many runs or more, may replace what is there. With `growth`, so may one
    that shares a setting with it, and what that lacks is kept in a folder under `EARLIER`.
    """

    def __init__(
        self,
        path: Path,
        study: dict[str, Any],
        figure_file: str,
        programs: dict[str, str] | None = None,
        growth: Growth | None = None,
    ) -> None:
        self._programs, self._growth = programs or {}, growth
        self.path, self.study = path, json.loads(json.dumps(with_precision(study)))
        self.unfinished, self.figure_file = path / UNFINISHED, figure_file
        self.check()

    def check(self, joining: bool = False) -> None:
        """Refuse another study's folder. One with no finished run is free, unless `joining` it."""
        self.sources: list[Source] = []
        self.unproved: set[str] = set()  # the algorithms whose stored runs may be of other code
        self._outdated: dict[Path, dict[str, Any]] = {}  # the attributes of what must be moved
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; {ADVICE}")
        if not (self.path / DATA_FILE).exists():
            self._refuse_any(self.path / name for name in (SUMMARY_FILE, self.figure_file))
        if not (self.unfinished / HEADER_FILE).exists():
            self._refuse_any(self.unfinished.glob("[!.]*"))
        try:
            causes = [self._admit(source, joining) for source in self._stored(joining)]
        except records.Changed as error:
            causes, self.sources = [str(error)], []
        if causes and not self.sources:
            raise InputError(f"{self.path} holds other results: {causes[0]}, or {ADVICE}")

    def _stored(self, joining: bool) -> Iterator[Source]:
        for folder in (self.path, *sorted(self.path.glob(f"{EARLIER}/[0-9]*"))):
            if (file := folder / DATA_FILE).exists():
                data = read_results(file)
                yield Source(file, data.attrs, data, None)
            header = folder / UNFINISHED / HEADER_FILE
            if header.exists() and (joining or any(header.parent.glob("*.npz"))):
                yield Source(header.parent, _read_header(header), None, None)

    def _admit(self, source: Source, joining: bool) -> str | None:
        """Take in stored runs if they are of use, and return how their study differs."""
        stored = json.loads(source.attrs["study"])
        cause = records.difference(stored, self.study)
        if cause is None:
            programs = json.loads(source.attrs.get("programs", "{}"))
            self.unproved |= records.compare(stored, self.study, programs, self._programs)
            self.sources.append(source)
            return None
        if joining and source.path == self.unfinished:  # the leader has just written that header
            raise records.Changed(cause)
        has_only_fewer_runs = not records.difference(
            stored, self.study | {"runs": stored.get("runs")}
        )
        if has_only_fewer_runs and source.path.parent == self.path:
            raise records.Changed(cause)
        overlap = self._growth.overlap(source.attrs) if self._growth else None
        if overlap:
            self.sources.append(source._replace(overlap=overlap))
        if not (overlap and overlap.is_covered and source.data is not None):
            self._outdated[source.path] = source.attrs
        return cause

    def _refuse_any(self, files: Iterable[Path]) -> None:
        for file in files:
            if file.exists():
                raise InputError(f"{file} would be overwritten; {ADVICE}")

    def _shelf(self, attrs: dict[str, Any]) -> Path:
        """Return the folder for an earlier form of the study: its own, or else a new one."""
        for path, own in self._outdated.items():
            if path.parent != self.path and own["study"] == attrs["study"]:
                return path.parent
        free = (self.path / EARLIER / str(number) for number in itertools.count(1))
        (shelf := next(path for path in free if not path.exists())).mkdir(parents=True)
        for folder in (shelf.parent, self.path):
            sync_folder(folder)
        return shelf

    def begin(self) -> None:
        """Make room for this study's unfinished runs, and write their header."""
        if (attrs := self._outdated.get(self.unfinished)) is not None:
            (shelf := self._shelf(attrs) / UNFINISHED).mkdir(exist_ok=True)
            write_atomically(shelf / HEADER_FILE, json.dumps(attrs).encode())
            for file in self.unfinished.glob("*.npz"):
                os.replace(file, shelf / file.name)
            for folder in (shelf, shelf.parent, self.unfinished):
                sync_folder(folder)
        self.unfinished.mkdir(exist_ok=True)
        sync_folder(self.path)
        write_atomically(self.unfinished / HEADER_FILE, json.dumps(self.provenance()).encode())

    def provenance(self) -> dict[str, Any]:
        """Return the attributes to store, with any other versions and devices that made runs."""
        own = attributes(self.study)
        used = [x.attrs for x in self.sources]
        devices = {name for x in used for name in x.get("device", "unknown").split("; ")}
        own["device"] = "; ".join(sorted({own["device"], *devices}))
        own |= {"inputs": json.dumps(self._growth.inputs)} if self._growth else {}
        own |= {"programs": json.dumps(self._programs)} if self._programs else {}
        earlier = [one for x in used for one in json.loads(x.get("earlier_versions", "[]"))]
        others = {*map(json.dumps, earlier), *(x["versions"] for x in used)} - {own["versions"]}
        return own | ({"earlier_versions": f"[{', '.join(sorted(others))}]"} if others else {})

    @contextlib.contextmanager
    def locked(self) -> Iterator["Folder"]:
        """Keep other writers out. The system drops the lock when its process dies."""
        import filelock

        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            sync_folder(self.path.absolute().parent)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another process is writing to {self.path}; {ADVICE}") from None
        except OSError as error:
            raise InputError(f"cannot write in {self.path}: {error.strerror}; {ADVICE}") from None
        try:
            self.check()  # another writer may have finished since
            yield self
        finally:
            lock.release()

    def save(self, data: "xarray.Dataset", summary: Any, draw: Callable[[Any], Any]) -> None:
        """Write the data, its summary table and the figure that `draw` makes of it."""
        data.attrs.update(self.provenance())
        content = io.BytesIO()  # HDF5 does not survive a full disk cleanly, so it writes to memory
        data.assign_attrs(checksum=checksums.of_values(data)).to_netcdf(content, engine="h5netcdf")
        checksums.append(content)
        if (attrs := self._outdated.get(file := self.path / DATA_FILE)) is not None:
            write_atomically(self._shelf(attrs) / DATA_FILE, file.read_bytes())
        write_atomically(file, content.getbuffer())
        for pattern in ("*.npz", ".*.tmp", HEADER_FILE):
            for file in self.unfinished.glob(pattern):
                file.unlink()
        with contextlib.suppress(OSError):
            self.unfinished.rmdir()
        write_atomically(self.path / SUMMARY_FILE, as_csv(summary).encode())
        write_figure(self.path / self.figure_file, draw(data))
