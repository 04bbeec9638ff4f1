"""Text that comes from users."""

import re
from pathlib import Path

from jaxstruct._core import checks


def read_text(path: Path, most_bytes: int) -> str:
    checks.within_limit(f"the size of {path} in bytes", path.stat().st_size, most_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise checks.InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def printable(text: str) -> str:
    """Without control codes, which a terminal would obey, or bytes that are not text."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).encode(errors="replace").decode()
