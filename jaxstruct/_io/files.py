"""Reads users' text, and writes files so that a crash never leaves half of one."""

import io
import os
import re
from pathlib import Path
from typing import Any

from jaxstruct._core import checks


def write_atomically(file: Path, content: bytes | memoryview) -> None:
    """Write a file that is either complete or as it was, even after a crash or a full disk."""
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
    write_atomically(file, image.getbuffer())


def as_csv(table: Any) -> str:
    """Return a table as CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def as_text(value: Any) -> Any:
        risky = isinstance(value, str) and re.match(r"[=+@-](?![\d.]+$)", value)
        return f"'{value}" if risky else value

    return table.reset_index().map(as_text).to_csv(index=False, lineterminator="\n")


def read_text(path: Path, most_bytes: int) -> str:
    checks.within_limit(f"the size of {path} in bytes", path.stat().st_size, most_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise checks.InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def printable(text: str) -> str:
    """Remove control codes, which a terminal would obey, and bytes that are not text."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).encode(errors="replace").decode()
