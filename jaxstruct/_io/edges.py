"""Reads a graph from a list of its edges."""

import io
import re
from pathlib import Path

import numpy as np

from jaxstruct._colme import limits
from jaxstruct._core import InputError
from jaxstruct._io.files import read_text

# Comments but not a spreadsheet's errors such as #REF!, NetworkX's empty {}, and separators.
_IGNORED = re.compile(r'#(?!N/A|[A-Z/0]+[!?]).*|\{\}|[,;"]|[^\S\n]')


def load_edges(path: Path, encoding: str | None = None) -> np.ndarray:
    """Return [E, 2] agents from a file with two numbers a line, below any headings."""
    import pandas

    text = read_text(path, 32 * limits.EDGES, encoding)
    lines = io.StringIO("one other extra\n" + _IGNORED.sub(" ", text))
    cells = pandas.read_csv(
        lines, sep=r"\s+", usecols=range(3), dtype=str, na_filter=False, skip_blank_lines=False
    )
    numbers = cells.apply(pandas.to_numeric, errors="coerce").to_numpy(float)
    filled, is_agent = cells.to_numpy() != "", (numbers >= 0) & (numbers < 2**31)
    is_agent &= numbers == np.floor(numbers)
    is_edge = is_agent[:, :2].all(1) & ~filled[:, 2]
    # A heading starts with two words, so that a damaged first edge does not pass for one.
    is_heading = (is_edge.cumsum() == 0) & np.isnan(numbers[:, :2]).all(1)
    if (bad := filled.any(1) & ~is_edge & ~is_heading).any():
        line = text.split("\n")[bad.argmax()].strip()
        raise InputError(
            f"{path}, line {bad.argmax() + 1}: {line[:60]!r} is not two agent numbers; "
            "mend it, or start it with # to skip it"
        )
    if not is_edge.any():
        raise InputError(f"{path} holds no edge; write two agent numbers, from 0 up, on each line")
    return numbers[is_edge, :2].astype(np.int64)
