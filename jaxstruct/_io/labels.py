"""Columns of labels, such as states or agents."""

import re
import unicodedata

import numpy as np

from jaxstruct._core import checks
from jaxstruct._io.files import printable
from jaxstruct._io.tables import MISSING, Table


def refuse_missing(
    file: Table, lines: list[int], name: str, cells: list[str], exact: bool, advice: str
) -> None:
    file.refuse_empty(lines, name, cells)
    if not exact and (missing := MISSING.intersection(cells)):
        row = min(map(cells.index, missing))
        raise file.error(
            lines[row],
            f"{cells[row]!r} under {name!r} looks like a missing value; {advice}, "
            "or pass --exact-labels if it is a label",
        )


def numbered(
    file: Table, lines: list[int], cells: list[str], exact: bool, most: int
) -> tuple[list[str], np.ndarray]:
    """Return the distinct labels in natural order, and each cell's index among them."""
    # A table library writes the whole number 3 as 3.0 in a column that once held a gap.
    names = {
        cell: printable(cell if exact else re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", cell))
        for cell in dict.fromkeys(cells)
    }
    checks.within_limit("the number of labels", len(names), most)
    spellings: dict[str, str] = {}
    for cell, name in names.items():
        bare = unicodedata.normalize("NFKC", name).casefold().rstrip(". ")
        if (first := spellings.setdefault(bare, name)) != name and not exact:
            raise file.error(
                lines[cells.index(cell)],
                f"{name!r} and {first!r} differ only in letter case or form; spell them alike, "
                "or pass --exact-labels if they are distinct",
            )

    def natural(label: str) -> tuple[list, str]:
        parts = re.split(r"([0-9]{1,18})", label.casefold())
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], label

    labels = sorted(set(names.values()), key=natural)
    place = {label: index for index, label in enumerate(labels)}
    return labels, np.array([place[names[cell]] for cell in cells])
