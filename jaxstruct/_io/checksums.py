"""The two checksums of a results file.

One, after the file's last byte, is checked before HDF5 reads anything, since damage can make that
library hang. The other covers the values and is an attribute, so it survives a copy by other tools.
"""

import hashlib
import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xarray

_MARK = b"\njaxstruct sha256 "


def of_bytes(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def _trailer(content: bytes | memoryview) -> bytes:
    return _MARK + of_bytes(content).encode()


def append(content: io.BytesIO) -> None:
    trailer = _trailer(content.getbuffer())
    content.seek(0, io.SEEK_END)
    content.write(trailer)


def is_intact(file: Path) -> bool:
    """Return False if the file ends with a checksum that does not match."""
    size = len(_trailer(b""))
    if file.stat().st_size <= size:
        return True
    content = np.memmap(file, mode="r")
    found = content[-size:].tobytes()
    return not found.startswith(_MARK) or found == _trailer(content[:-size].data)


def of_values(data: "xarray.Dataset") -> str:
    """Hash a dataset's arrays, whatever their order and their types of text."""
    hashed = hashlib.sha256()
    for name in sorted(map(str, data.variables)):
        own = data.variables[name]
        values = own.transpose(*sorted(map(str, own.dims))).values
        hashed.update(repr((name, sorted(own.sizes.items()))).encode())
        is_text = values.dtype.kind in "OU"
        hashed.update(
            repr(values.tolist()).encode() if is_text else np.ascontiguousarray(values).data
        )
    return hashed.hexdigest()
