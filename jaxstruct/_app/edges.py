"""Graphs from edge-list files."""

import re
from pathlib import Path

import numpy as np

from jaxstruct._core import checks, limits
from jaxstruct._core.checks import InputError

_EDGE = re.compile(r'"?([0-9]{1,9})(?:\.0*)?"?[\s,;]+"?([0-9]{1,9})(?:\.0*)?"?[\s,;]*(?:\{\})?')


def load_edges(path: Path) -> np.ndarray:
    """Read two agent numbers a line, after any headings; # starts a comment."""
    checks.within_limit(f"the size of {path} in bytes", path.stat().st_size, 32 * limits.EDGES)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    numbers: list[int] = []
    for number, whole in enumerate(text.splitlines(), 1):
        line = whole.partition("#")[0].strip().strip(",;").strip()
        if edge := _EDGE.fullmatch(line):
            numbers += map(int, edge.groups())
        elif line and (numbers or re.match(r'"?[-+]?[0-9]', line)):
            raise InputError(f"{path}, line {number}: {line[:60]!r} is not two agent numbers")
    if not numbers:
        raise InputError(f"{path} holds no edge; write two agent numbers, from 0 up, on each line")
    return np.reshape(numbers, (-1, 2))
