"""The results folder: labelled data in NetCDF, with a summary and a figure made from it."""

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxstruct._core import InputError
from jaxstruct._io import checksums, records
from jaxstruct._io.files import as_csv, sync_folder, write_atomically, write_figure
from jaxstruct._runtime.lanes import default_device

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
DATA_FILE = "results.nc"
SUMMARY_FILE = "summary.csv"
UNFINISHED = "unfinished"  # a folder of the runs that are not yet in DATA_FILE
HEADER_FILE = "study.json"  # in that folder
_ADVICE = "choose another --out folder"


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read what a command stored with `--out`, from the folder or its `results.nc`."""
    import xarray

    file = Path(path) / DATA_FILE if Path(path).is_dir() else Path(path)
    if not file.exists() and (Path(path) / UNFINISHED).is_dir():
        raise InputError(f"{path} holds an unfinished study; repeat its command to finish it")
    damage = f"{file} is damaged, or was changed after it was stored"
    advice = "restore it from a copy, or delete it and repeat its command"
    if not checksums.is_intact(file):
        raise InputError(f"{damage}: its checksum does not match; {advice}")
    try:
        data = xarray.load_dataset(file, engine="h5netcdf")
    except Exception as error:  # HDF5 has many ways to fail on a damaged file
        raise InputError(f"{file} is not a readable results file: {error}") from None
    _check_format(file, data.attrs)
    if data.attrs.pop("checksum", None) not in (None, checksums.of_values(data)):
        raise InputError(f"{damage}: the checksum of its values does not match; {advice}")
    return data


def _check_format(file: Path, attributes: Any) -> None:
    if not (isinstance(attributes, dict) and {"format_version", "study"} <= set(attributes)):
        raise InputError(f"{file} was not written by jaxstruct")
    if (found := attributes["format_version"]) != FORMAT_VERSION:
        raise InputError(f"{file} has format version {found}; upgrade jaxstruct to read it")


def _read_header(file: Path) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes())
    except ValueError:
        raise InputError(
            f"{file} is empty or damaged, so the runs beside it cannot be matched to a study; "
            f"restore it from a copy, or delete {file.parent} to compute them again"
        ) from None
    _check_format(file, found)
    return found


def digest(*trees: Any) -> str:
    """Hash arrays that a study uses but does not store, to detect a change when it resumes."""
    content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(trees))
    return hashlib.sha256(content).hexdigest()


def _with_precision(study: dict[str, Any]) -> dict[str, Any]:
    return study | {"x64": jax.enable_x64.value}


def attributes(study: dict[str, Any]) -> dict[str, Any]:
    versions = {name: version(name) for name in ("jaxstruct", "jax", "jaxlib", "numpy")}
    return {
        "format_version": FORMAT_VERSION,
        "study": json.dumps(_with_precision(study)),
        "versions": json.dumps(versions),
        "device": default_device().device_kind,
    }


def labelled(variables: dict, coordinates: dict, study: dict[str, Any]) -> "xarray.Dataset":
    import xarray

    return xarray.Dataset(variables, coordinates, attributes(study))


def study_of(data: "xarray.Dataset") -> dict[str, Any]:
    return json.loads(data.attrs["study"])


class Folder:
    """The folder of one study. Creating this object only checks that nothing would be lost.

    Only the same study, with as many runs or more, may replace what is there.
    """

    def __init__(
        self,
        path: Path,
        study: dict[str, Any],
        figure_file: str,
        programs: dict[str, str] | None = None,
    ) -> None:
        self._programs = programs or {}
        self.path, self.study = path, json.loads(json.dumps(_with_precision(study)))
        self.unfinished, self.figure_file = path / UNFINISHED, figure_file
        self.check()

    def check(self, joining: bool = False) -> None:
        """Refuse another study's folder. One with no finished run is free, unless `joining` it."""
        self.previous: xarray.Dataset | None = None
        self.unproved: set[str] = set()  # the algorithms whose stored runs may be of other code
        self._earlier: list[dict[str, str]] = []
        self._devices: set[str] = set()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; {_ADVICE}")
        if (self.path / DATA_FILE).exists():
            self.previous = load_results(self.path)
            self._compare(self.previous.attrs)
        else:
            self._refuse_any(self.path / name for name in (SUMMARY_FILE, self.figure_file))
        header = self.unfinished / HEADER_FILE
        if header.exists():
            if joining or any(self.unfinished.glob("*.npz")):
                self._compare(_read_header(header))
        else:
            self._refuse_any(self.unfinished.glob("[!.]*"))

    def _refuse_any(self, files: Iterable[Path]) -> None:
        for file in files:
            if file.exists():
                raise InputError(f"{file} would be overwritten; {_ADVICE}")

    def _compare(self, found: dict[str, Any]) -> None:
        stored, programs = json.loads(found["study"]), json.loads(found.get("programs", "{}"))
        try:
            self.unproved |= records.compare(stored, self.study, programs, self._programs)
        except InputError as error:
            raise InputError(f"{self.path} holds other results: {error}, or {_ADVICE}") from None
        self._devices.update(found.get("device", "unknown").split("; "))
        self._earlier += [
            *json.loads(found.get("earlier_versions", "[]")),
            json.loads(found["versions"]),
        ]

    def provenance(self) -> dict[str, Any]:
        """Return the attributes to store, with any other versions and devices that made runs."""
        own = attributes(self.study)
        own["device"] = "; ".join(sorted({own["device"], *self._devices}))
        own |= {"programs": json.dumps(self._programs)} if self._programs else {}
        others = {json.dumps(versions) for versions in self._earlier} - {own["versions"]}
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
            raise InputError(f"another process is writing to {self.path}; {_ADVICE}") from None
        except OSError as error:
            raise InputError(f"cannot write in {self.path}: {error.strerror}; {_ADVICE}") from None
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
        write_atomically(self.path / DATA_FILE, content.getbuffer())
        for pattern in ("*.npz", ".*.tmp", HEADER_FILE):
            for file in self.unfinished.glob(pattern):
                file.unlink()
        with contextlib.suppress(OSError):
            self.unfinished.rmdir()
        write_atomically(self.path / SUMMARY_FILE, as_csv(summary).encode())
        write_figure(self.path / self.figure_file, draw(data))
