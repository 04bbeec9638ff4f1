"""The results folder: labelled data in NetCDF, beside files that are drawn from it."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable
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


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read what a command stored with `--out`, from the folder or its `results.nc`."""
    import xarray

    file = Path(path) / DATA_FILE if Path(path).is_dir() else Path(path)
    file.stat()  # a missing file is the system's error, not a damaged store
    try:
        data = xarray.load_dataset(file, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is not a readable results file: {error}") from None
    found = data.attrs.get("format_version")
    if found is None or "study" not in data.attrs:
        raise InputError(f"{file} was not written by jaxstruct")
    if found != FORMAT_VERSION:
        raise InputError(f"{file} has format version {found}; upgrade jaxstruct to read it")
    return data


def digest(*trees: Any) -> str:
    """Identifies arrays that a study depends on but does not store."""
    content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(trees))
    return hashlib.sha256(content).hexdigest()


def labelled(variables: dict, coordinates: dict, study: dict[str, Any]) -> "xarray.Dataset":
    import xarray

    versions = {name: version(name) for name in ("jaxstruct", "jax", "jaxlib", "numpy")}
    attributes = {
        "format_version": FORMAT_VERSION,
        "study": json.dumps(study),
        "versions": json.dumps(versions),
    }
    return xarray.Dataset(variables, coordinates, attributes)


def standard_error(values: "xarray.DataArray") -> "xarray.DataArray":
    """Of the mean over runs; NaN for a single run."""
    if values.sizes["run"] == 1:
        return values.mean("run") * float("nan")
    return values.astype(float).std("run", ddof=1) / values.sizes["run"] ** 0.5


def claim(folder: Path, study: dict[str, Any], figures: Iterable[str]) -> None:
    """Make sure that `study` can be stored in `folder` and that storing it loses nothing.

    Only the same study, with as many runs or more, may replace what is there.
    """
    advice = "choose another --out folder"
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; {advice}")
    if (folder / DATA_FILE).exists():
        old = json.loads(load_results(folder).attrs["study"])
        for name, value in study.items():
            if value != old.get(name) and not (name == "runs" and value > old[name]):
                raise InputError(
                    f"{folder} holds other results ({name} is {old.get(name)!r} there and "
                    f"{value!r} here); {advice}"
                )
    else:
        for name in (SUMMARY_FILE, *figures):
            if (folder / name).exists():
                raise InputError(f"{folder / name} would be overwritten; {advice}")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write in {nearest}: {error.strerror}; {advice}") from None


def save(
    folder: Path, data: "xarray.Dataset", summary: Any, figures: dict[str, Callable[..., Any]]
) -> None:
    """Write the data, its summary table, and each figure as drawn by its function of the data."""
    claim(folder, json.loads(data.attrs["study"]), figures)  # the folder may have changed since
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        data.to_netcdf(Path(scratch, DATA_FILE), engine="h5netcdf")
        os.replace(Path(scratch, DATA_FILE), folder / DATA_FILE)
    summary.to_csv(folder / SUMMARY_FILE)
    for name, draw in figures.items():
        draw(data).savefig(folder / name, dpi=150)
