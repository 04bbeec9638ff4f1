"""Reads and writes the NumPy archives that hold runs, states and agents."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from jaxstruct._io.files import write_atomically


def read_archive(file: Path) -> dict[str, np.ndarray] | None:
    """Return the arrays of a NumPy archive, or None if it is damaged."""
    try:
        with file.open("rb") as stream:
            return dict(np.load(stream, allow_pickle=False))
    except Exception:  # an archive has checksums, and many ways to fail them
        return None


def write_archive(file: Path, arrays: Mapping[str, ArrayLike]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)  # type: ignore[arg-type]
    write_atomically(file, content.getbuffer())
