"""Graphs from edge-list files."""

import re
from pathlib import Path

import numpy as np

from jaxstruct._app.text import read_text
from jaxstruct._core import limits
from jaxstruct._core.checks import InputError

_FIELD = re.compile(r'[^\s,;"]+')


def _number(field: str) -> float | None:
    try:
        return float(field)
    except ValueError:
        return None


def load_edges(path: Path) -> np.ndarray:
    """Read two agent numbers a line, after any headings; # starts a comment."""
    text = read_text(path, 32 * limits.EDGES)
    numbers: list[int] = []
    for index, whole in enumerate(text.splitlines(), 1):
        line = whole.partition("#")[0].strip().removesuffix("{}")  # NetworkX's empty attributes
        fields = [_number(field) for field in _FIELD.findall(line)]
        agents = [int(x) for x in fields if x is not None and x.is_integer() and 0 <= x < 2**31]
        # A damaged first edge must not pass for a heading.
        is_heading = not numbers and fields[:2] == [None] * min(len(fields), 2) and len(agents) < 2
        if len(agents) == len(fields) == 2:
            numbers += agents
        elif fields and not is_heading:
            raise InputError(
                f"{path}, line {index}: {line[:60]!r} is not two agent numbers; "
                "mend it, or start it with # to skip it"
            )
    if not numbers:
        raise InputError(f"{path} holds no edge; write two agent numbers, from 0 up, on each line")
    return np.reshape(numbers, (-1, 2))
