"""Stored results: labelled data in NetCDF."""

import hashlib
import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxstruct._core import InputError
from jaxstruct._io import checksums
from jaxstruct._runtime.lanes import default_device

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
DATA_FILE = "results.nc"
SUMMARY_FILE = "summary.csv"
UNFINISHED = "unfinished"  # a folder of the runs that are not yet in DATA_FILE


def read_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read a folder's results, or a `results.nc`, and verify them."""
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
    check_format(file, data.attrs)
    if data.attrs.pop("checksum", None) not in (None, checksums.of_values(data)):
        raise InputError(f"{damage}: the checksum of its values does not match; {advice}")
    return data


def check_format(file: Path, attributes: Any) -> None:
    if not (isinstance(attributes, dict) and {"format_version", "study"} <= set(attributes)):
        raise InputError(f"{file} was not written by jaxstruct")
    if (found := attributes["format_version"]) != FORMAT_VERSION:
        raise InputError(f"{file} has format version {found}; upgrade jaxstruct to read it")


def digest(*trees: Any) -> str:
    """Hash arrays that a study uses but does not store, to detect a change when it resumes."""
    content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(trees))
    return hashlib.sha256(content).hexdigest()


def with_precision(study: dict[str, Any]) -> dict[str, Any]:
    return study | {"x64": jax.enable_x64.value}


def attributes(study: dict[str, Any]) -> dict[str, Any]:
    versions = {name: version(name) for name in ("jaxstruct", "jax", "jaxlib", "numpy")}
    return {
        "format_version": FORMAT_VERSION,
        "study": json.dumps(with_precision(study)),
        "versions": json.dumps(versions),
        "device": default_device().device_kind,
    }


def labelled(variables: dict, coordinates: dict, study: dict[str, Any]) -> "xarray.Dataset":
    import xarray

    return xarray.Dataset(variables, coordinates, attributes(study))


def study_of(data: "xarray.Dataset") -> dict[str, Any]:
    return json.loads(data.attrs["study"])
