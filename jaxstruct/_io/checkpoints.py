"""Checkpoints: the finished runs of an unfinished study, a few seconds of work to a file."""

import io
import json
import time
from collections.abc import Iterator

import numpy as np

from jaxstruct._io import results
from jaxstruct._io.files import sync_folder, write_atomically

Piece = dict[str, np.ndarray]  # "run" and each variable, for some runs of one cell

# The interval between files is a share of the time so far, so that a long study makes few of them.
_SHARE, _SHORTEST_SECONDS, _LONGEST_SECONDS = 0.01, 0.5, 30.0


class Checkpoint:
    def __init__(self, folder: results.Folder) -> None:
        self._folder, self._path = folder, folder.unfinished
        self._held: dict[int, list[Piece]] = {}
        self._began = self._written = time.monotonic()

    def begin(self) -> None:
        self._path.mkdir(exist_ok=True)
        sync_folder(self._folder.path)
        header = json.dumps(self._folder.provenance())
        write_atomically(self._path / results.HEADER_FILE, header.encode())

    def read(self) -> Iterator[tuple[int, Piece]]:
        """Yield each piece with its cell's number. Damaged ones are skipped, and made again."""
        for file in sorted(self._path.glob("*.npz")):
            try:
                with file.open("rb") as stream:
                    piece = dict(np.load(stream, allow_pickle=False))
                cell = int(piece.pop("cell"))
            except Exception:  # an archive has checksums, and many ways to fail them
                continue
            yield cell, piece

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
            content = io.BytesIO()
            np.savez(content, cell=cell, **joined)
            write_atomically(self._path / f"{cell}-{joined['run'].min()}.npz", content.getbuffer())
        self._written = time.monotonic()
