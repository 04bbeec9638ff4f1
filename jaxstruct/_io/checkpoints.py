"""Checkpoints: the finished runs of an unfinished study, a few seconds of work to a file."""

import io
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxstruct._io.files import write_atomically

Piece = dict[str, np.ndarray]  # "run" and each variable, for some runs of one cell

# The interval between files is a share of the time so far, so that a long study makes few of them.
_SHARE, _SHORTEST_SECONDS, _LONGEST_SECONDS = 0.01, 0.5, 30.0


def read_archive(file: Path) -> Piece | None:
    """Return the arrays of a NumPy archive, or None if it is damaged."""
    try:
        with file.open("rb") as stream:
            return dict(np.load(stream, allow_pickle=False))
    except Exception:  # an archive has checksums, and many ways to fail them
        return None


def write_archive(file: Path, arrays: dict) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_atomically(file, content.getbuffer())


def read_pieces(path: Path) -> Iterator[tuple[int, Piece]]:
    """Yield each piece with its cell's number. Damaged ones are skipped, and made again."""
    for file in sorted(path.glob("*.npz")):
        if (piece := read_archive(file)) and "cell" in piece:
            yield int(piece.pop("cell")), piece


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._held: dict[int, list[Piece]] = {}
        self._began = self._written = time.monotonic()

    def add(self, cell: int, piece: Piece) -> None:
        self._held.setdefault(cell, []).append(piece)
        now = time.monotonic()
        interval = min(max(_SHARE * (now - self._began), _SHORTEST_SECONDS), _LONGEST_SECONDS)
        if now - self._written >= interval:
            self.flush()

    def flush(self) -> None:
        while self._held:
            cell, pieces = self._held.popitem()
            joined: dict = {name: np.concatenate([p[name] for p in pieces]) for name in pieces[0]}
            write_archive(
                self._path / f"{cell}-{joined['run'].min()}.npz", {"cell": cell, **joined}
            )
        self._written = time.monotonic()
