"""The results folder: labelled data in NetCDF, beside files that are drawn from it."""

import contextlib
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxstruct._core.checks import InputError

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
DATA_FILE = "results.nc"
SUMMARY_FILE = "summary.csv"
UNFINISHED = "unfinished"  # a folder of the runs that are not yet in DATA_FILE
HEADER_FILE = "study.json"  # in that folder
_ADVICE = "choose another --out folder"

Figures = dict[str, Callable[..., Any]]  # by file name, a function that draws from the data


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read what a command stored with `--out`, from the folder or its `results.nc`."""
    import xarray

    file = Path(path) / DATA_FILE if Path(path).is_dir() else Path(path)
    if not file.exists() and (Path(path) / UNFINISHED).is_dir():
        raise InputError(f"{path} holds an unfinished study; repeat its command to finish it")
    file.stat()  # a missing file is the system's error, not a damaged store
    try:
        data = xarray.load_dataset(file, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is not a readable results file: {error}") from None
    _check_format(file, data.attrs)
    return data


def _check_format(file: Path, attributes: Any) -> None:
    if not (isinstance(attributes, dict) and {"format_version", "study"} <= set(attributes)):
        raise InputError(f"{file} was not written by jaxstruct")
    if (found := attributes["format_version"]) != FORMAT_VERSION:
        raise InputError(f"{file} has format version {found}; upgrade jaxstruct to read it")


def digest(*trees: Any) -> str:
    """Identifies arrays that a study depends on but does not store."""
    content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(trees))
    return hashlib.sha256(content).hexdigest()


def attributes(study: dict[str, Any]) -> dict[str, Any]:
    versions = {name: version(name) for name in ("jaxstruct", "jax", "jaxlib", "numpy")}
    return {
        "format_version": FORMAT_VERSION,
        "study": json.dumps(study),
        "versions": json.dumps(versions),
    }


def labelled(variables: dict, coordinates: dict, study: dict[str, Any]) -> "xarray.Dataset":
    import xarray

    return xarray.Dataset(variables, coordinates, attributes(study))


def study_of(data: "xarray.Dataset") -> dict[str, Any]:
    return json.loads(data.attrs["study"])


def write_whole(file: Path, content: bytes | memoryview) -> None:
    """After a crash or a full disk, the file is either as it was, or complete."""
    draft = file.with_name(f".{file.name}.tmp")
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, file)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(
            error.errno, f"cannot write {file}: {error.strerror}; mend that and repeat the command"
        ) from None


def write_figure(file: Path, figure: Any) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=file.suffix[1:], dpi=150)
    write_whole(file, image.getbuffer())


def as_csv(table: Any) -> str:
    """A text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""

    def inert(value: Any) -> Any:
        risky = isinstance(value, str) and re.match(r"[=+@-](?![\d.]+$)", value)
        return f"'{value}" if risky else value

    return table.reset_index().map(inert).to_csv(index=False, lineterminator="\n")


class Folder:
    """A folder in which `study` can be stored with nothing lost. Making one only checks that.

    Only the same study, with as many runs or more, may replace what is there.
    """

    def __init__(self, path: Path, study: dict[str, Any], figures: Figures) -> None:
        self.path, self.study, self.figures = path, json.loads(json.dumps(study)), figures
        self.unfinished = path / UNFINISHED
        self.check()

    def check(self, joining: bool = False) -> None:
        """A study that never finished a run has no claim, unless this process is `joining` it."""
        self.previous: xarray.Dataset | None = None
        self._earlier: list[dict[str, str]] = []
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; {_ADVICE}")
        if (self.path / DATA_FILE).exists():
            self.previous = load_results(self.path)
            self._compare(self.previous.attrs)
        else:
            self._refuse_any(self.path / name for name in (SUMMARY_FILE, *self.figures))
        header = self.unfinished / HEADER_FILE
        if header.exists():
            try:
                found = json.loads(header.read_bytes())
            except ValueError:
                found = None
            _check_format(header, found)
            if joining or any(self.unfinished.glob("*.npz")):
                self._compare(found)
        else:
            self._refuse_any(self.unfinished.glob("[!.]*"))

    def _refuse_any(self, files: Iterable[Path]) -> None:
        for file in files:
            if file.exists():
                raise InputError(f"{file} would be overwritten; {_ADVICE}")

    def _compare(self, found: dict[str, Any]) -> None:
        old = json.loads(found["study"])
        for name in self.study | old:
            here, there = self.study.get(name), old.get(name)
            grown = name == "runs" and here and there and np.max(here) >= np.max(there)
            if here != there and not grown:
                raise InputError(
                    f"{self.path} holds other results ({name} is {there!r} there and {here!r} "
                    f"here); {_ADVICE}"
                )
        self._earlier += [
            *json.loads(found.get("earlier_versions", "[]")),
            json.loads(found["versions"]),
        ]

    def provenance(self) -> dict[str, Any]:
        """The attributes to store. They name any other libraries that made some of the runs."""
        own = attributes(self.study)
        others = {json.dumps(versions) for versions in self._earlier} - {own["versions"]}
        return own | ({"earlier_versions": f"[{', '.join(sorted(others))}]"} if others else {})

    @contextlib.contextmanager
    def locked(self) -> Iterator["Folder"]:
        """Keep other writers out. The system drops the lock when its process dies."""
        import filelock

        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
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

    def save(self, data: "xarray.Dataset", summary: Any) -> None:
        """Write the data, its summary table and its figures."""
        data.attrs.update(self.provenance())
        content = io.BytesIO()  # HDF5 does not survive a full disk cleanly, so it writes to memory
        data.to_netcdf(content, engine="h5netcdf")
        write_whole(self.path / DATA_FILE, content.getbuffer())
        for pattern in ("*.npz", ".*.tmp", HEADER_FILE):
            for file in self.unfinished.glob(pattern):
                file.unlink()
        with contextlib.suppress(OSError):
            self.unfinished.rmdir()
        write_whole(self.path / SUMMARY_FILE, as_csv(summary).encode())
        for name, draw in self.figures.items():
            write_figure(self.path / name, draw(data))
