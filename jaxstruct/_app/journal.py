"""Finished runs on disk, a few seconds of work to a file, until their study is stored."""

import io
import json
import time
import zipfile
from collections.abc import Iterator

import numpy as np

from jaxstruct._app import store

Piece = dict[str, np.ndarray]  # "run" and each variable, for some runs of one cell

# Files are written this often: a share of the time so far, so that a long study makes few of them.
_SHARE, _SHORTEST_SECONDS, _LONGEST_SECONDS = 0.01, 0.5, 30.0


class Journal:
    def __init__(self, folder: store.Folder) -> None:
        self._folder, self._path = folder, folder.unfinished
        self._held: dict[int, list[Piece]] = {}
        self._began = self._written = time.monotonic()

    def begin(self) -> None:
        self._path.mkdir(exist_ok=True)
        header = json.dumps(self._folder.provenance())
        store.write_whole(self._path / store.HEADER_FILE, header.encode())

    def has_begun(self) -> bool:
        return (self._path / store.HEADER_FILE).exists()

    def read(self) -> Iterator[tuple[int, Piece]]:
        """Each piece, with its cell's number. A damaged one is left out, and so made again."""
        for file in sorted(self._path.glob("*.npz")):
            try:
                with file.open("rb") as stream:
                    piece = dict(np.load(stream, allow_pickle=False))
                yield int(piece.pop("cell")), piece
            except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
                continue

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
            store.write_whole(self._path / f"{cell}-{joined['run'].min()}.npz", content.getbuffer())
        self._written = time.monotonic()
