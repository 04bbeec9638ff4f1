"""CSV files of logged transitions and of logged samples."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxstruct._core import InputError, checks
from jaxstruct._core.names import nearest
from jaxstruct._io.files import printable, read_text
from jaxstruct._mdp import limits
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.structure import clustering
from jaxstruct._mdp.tables import checked_range

COLUMNS = ("state", "action", "reward", "next_state")
_LARGEST_FILE = 2**28
_SEPARATORS = "\t;,"
_TOTALS = ("total", "totals", "grand_total", "sum", "mean", "average")
_TIME_COLUMNS = ("", "time", "step", "timestep", "timestamp", "date", "index", "unnamed_0")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


def _separator(header: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_SEPARATORS, key=header.count, reverse=True)
    return sniffer.sniff(header + ",", _SEPARATORS).delimiter  # a single column needs the comma


class _CsvFile:
    """A CSV file's header and the rows under it, without the blank ones."""

    def __init__(self, path: Path) -> None:
        self.path, text = path, unicodedata.normalize("NFC", read_text(path, _LARGEST_FILE))
        self.separator = _separator(
            next((x.strip(" \n") for x in io.StringIO(text) if x.strip()), "")
        )
        self._rows = self._read(text)
        self.header_line, self.header = next(self._rows, (0, []))
        if self.header and self.header[0].lower().startswith("sep="):  # Excel's own hint
            self.header_line, self.header = next(self._rows, (0, []))
        if not self.header:
            raise InputError(f"{path} is empty")

    def _read(self, text: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=self.separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise self.error(reader.line_num, f"{error}; is a quote left open?") from None

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def columns(self, wanted: list[int]) -> tuple[list[int], list[list[str]]]:
        """Return each row's line number, and the wanted columns, whose cells must not be empty."""
        lines, columns = [], [[] for _ in wanted]  # type: tuple[list[int], list[list[str]]]
        for line, cells in self._rows:
            if len(cells) > len(self.header):
                raise self.error(
                    line,
                    f"{len(cells)} cells, but the header on line {self.header_line} has "
                    f"{len(self.header)}; the header must come first, and a cell that holds "
                    f"{self.separator!r} must be quoted",
                )
            if any("\n" in cells[index] for index in wanted if index < len(cells)):
                raise self.error(line, "a cell runs over several lines; is a quote left open?")
            if cells == self.header:
                raise self.error(line, "the header is repeated; remove that line")
            for index, column in zip(wanted, columns, strict=True):
                if index >= len(cells) or not cells[index]:
                    raise self.error(line, f"there is no value under {self.header[index]!r}")
                column.append(cells[index])
            lines.append(line)
        if not lines:
            raise InputError(f"{self.path} has no row under its header")
        if _key(cells[0]) in _TOTALS and sum(own.count(cells[0]) for own in columns) <= 1:
            raise self.error(lines[-1], f"{cells[0]!r} looks like a row of totals; remove it")
        return lines, columns

    def numbers(self, lines: list[int], names: list[str], columns: list[list[str]]) -> np.ndarray:
        """Parse cells as [row, column] numbers. A comma is a decimal mark only if unambiguous."""
        commas = self.separator != "," and (
            any("," in x and not _MAY_BE_THOUSANDS.fullmatch(x) for cells in columns for x in cells)
            and not any("." in x for cells in columns for x in cells)
        )
        table = np.empty((len(lines), len(columns)))
        for index, (name, cells) in enumerate(zip(names, columns, strict=True)):
            for row, cell in enumerate(cells):
                text = (cell.replace(",", ".") if commas else cell).replace("−", "-")
                if not (_NUMBER.fullmatch(text) and math.isfinite(value := float(text))):
                    raise self.error(
                        lines[row], f"{cell[:40]!r} under {name!r} is not a number like 1234.5"
                    )
                table[row, index] = value
        return table


def _key(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


class Log(NamedTuple):
    states: list[str]
    actions: list[str]
    counts: Counts


def load_log(path: Path, reward_range: list[float] | None, exact_labels: bool) -> Log:
    """Count the transitions. States and actions are numbered in the order of their labels."""
    file, bounds = _CsvFile(path), checked_range(reward_range or (0.0, 1.0))
    headings = [_key(heading).replace("nextstate", "next_state") for heading in file.header]
    for name in COLUMNS:
        if headings.count(name) != 1:
            close = nearest(name, [h for h in headings if h not in COLUMNS])
            raise file.error(
                file.header_line,
                f"the header must name each of {', '.join(COLUMNS)} once, but has "
                f"{headings.count(name)} of {name}" + (f"; rename {close!r}?" if close else ""),
            )
    lines, (state, action, reward, following) = file.columns(list(map(headings.index, COLUMNS)))
    rewards = file.numbers(lines, ["reward"], [reward])[:, 0]
    if (outside := (rewards < bounds[0]) | (rewards > bounds[1])).any():
        raise file.error(
            lines[outside.argmax()],
            f"the reward {reward[outside.argmax()]} is outside {bounds.tolist()}; state the range "
            "that rewards can take with --reward-range LOW HIGH",
        )
    states, numbers = _numbered(file, lines * 2, state + following, exact_labels)
    actions, chosen = _numbered(file, lines, action, exact_labels)
    clustering.check_size(len(states), len(actions))
    shape, (here, there) = (len(states), len(actions), len(states)), numbers.reshape(2, -1)
    transitions, sums = np.zeros(shape, np.int32), np.zeros(shape[:2])
    np.add.at(transitions, (here, chosen, there), 1)
    np.add.at(sums, (here, chosen), rewards)
    return Log(states, actions, Counts.from_arrays(transitions, sums, reward_range=bounds))


def _numbered(
    file: _CsvFile, lines: list[int], cells: list[str], exact: bool
) -> tuple[list[str], np.ndarray]:
    """Return the distinct labels in natural order, and each cell's index among them."""
    # A table library writes the whole number 3 as 3.0 in a column that once held a gap.
    names = {
        cell: printable(cell if exact else re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", cell))
        for cell in dict.fromkeys(cells)
    }
    checks.within_limit("the number of labels", len(names), 2 * limits.CLUSTERED_PAIRS)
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


def load_samples(path: Path) -> tuple[list[str], np.ndarray]:
    """Return the agents' names and [time, agent] samples. A first column of times is skipped."""
    file = _CsvFile(path)
    header, line = [printable(name) for name in file.header], file.header_line
    header[0] = header[0].removeprefix("# ")  # as NumPy's savetxt writes it
    first = int(_key(header[0]) in _TIME_COLUMNS and (not header[0] or bool(_key(header[0]))))
    names = header[first:]
    counted = [[str(i + origin) for i in range(len(names))] for origin in (0, 1)]
    if all(_NUMBER.fullmatch(name.replace(",", ".")) for name in names) and names not in counted:
        raise file.error(line, "the first row must name the agents, as in ann,bob,cy")
    seen = set()
    for name in names:
        if not name or name in seen:
            raise file.error(
                line, f"two agents are named {name!r}" if name else "a column has no name"
            )
        seen.add(name)
    lines, columns = file.columns(list(range(first, len(header))))
    return names, file.numbers(lines, names, columns)
