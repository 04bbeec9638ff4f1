"""Tables of logged transitions."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxstruct._core.checks import within_limit
from jaxstruct._core.names import nearest
from jaxstruct._io.labels import numbered, refuse_missing
from jaxstruct._io.tables import Row, Table, column_key
from jaxstruct._mdp import limits
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.limits import DENSE_ENTRIES
from jaxstruct._mdp.rewards import checked_range
from jaxstruct._mdp.structure.approx_equivalence import check_size

# The headings of each column, without their _. Of several in one header, an earlier group wins.
COLUMNS = {
    "state": ["state", "states obs observation observations", "s st"],
    "action": ["action", "actions act", "a at"],
    "reward": ["reward", "rewards rew", "r rt"],
    "next_state": [
        "nextstate",
        "nextstates nextobs nextobservation nextobservations newstate newobs statenext obsnext",
        "sp sprime snext nexts ns s2 st1",
    ],
}
_ENDING = ["terminated", "terminal terminals terminations isterminal", "done dones"]
_FLAGS = {"1": True, "true": True, "t": True, "yes": True}
_FLAGS |= {"0": False, "false": False, "f": False, "no": False}
_ENDING_ADVICE = "remove the row, mark an episode's end in a column named terminated"
_MOST_LABELS = 2 * limits.CLUSTERED_PAIRS
END = "(terminated)"  # the state that a transition which ends its episode leads to


class Log(NamedTuple):
    states: list[str]
    actions: list[str]
    counts: Counts


def _matches(header: list[str], groups: list[str]) -> list[int]:
    """Return the columns that have a heading of the first group that the header uses."""
    keys = [column_key(heading).replace("_", "") for heading in header]
    found = ([i for i, key in enumerate(keys) if key in group.split()] for group in groups)
    return next(filter(None, found), [])


def _find_header(rows: list[Row]) -> int:
    named = [sum(bool(_matches(cells, x)) for x in COLUMNS.values()) for _, cells in rows]
    return named.index(max(named)) if max(named) > 1 else 0


def load_log(
    path: Path, reward_range: list[float] | None, exact_labels: bool, encoding: str | None = None
) -> Log:
    """Count the transitions. States and actions are numbered in the order of their labels."""
    file, bounds = Table(path, encoding, _find_header), checked_range(reward_range or (0.0, 1.0))
    wanted = [_column(file, name) for name in COLUMNS]
    ending = _matches(file.header, _ENDING)[:1]
    lines, (state, action, reward, following, *flags) = file.columns(wanted + ending)
    for index, cells in zip(ending, flags, strict=True):
        ends = _flags(file, lines, file.header[index], cells)
        following = [END if end else cell for end, cell in zip(ends, following, strict=True)]
    for index, cells in ((wanted[0], state), (wanted[1], action), (wanted[3], following)):
        refuse_missing(file, lines, file.header[index], cells, exact_labels, _ENDING_ADVICE)
    rewards = file.numbers(lines, [file.header[wanted[2]]], [reward])[:, 0]
    if (outside := (rewards < bounds[0]) | (rewards > bounds[1])).any():
        raise file.error(
            lines[outside.argmax()],
            f"the reward {reward[outside.argmax()]} is outside {bounds.tolist()}; state the range "
            "that rewards can take with --reward-range LOW HIGH",
        )
    states, numbers = numbered(file, lines * 2, state + following, exact_labels, _MOST_LABELS)
    actions, chosen = numbered(file, lines, action, exact_labels, _MOST_LABELS)
    check_size(len(states), len(actions))
    within_limit("S × A × S of a log", len(states) ** 2 * len(actions), DENSE_ENTRIES)
    shape, (here, there) = (len(states), len(actions), len(states)), numbers.reshape(2, -1)
    transitions, sums = np.zeros(shape, np.int32), np.zeros(shape[:2])
    np.add.at(transitions, (here, chosen, there), 1)
    np.add.at(sums, (here, chosen), rewards - bounds[0])
    sums += transitions.sum(-1) * float(bounds[0])
    return Log(states, actions, Counts.from_arrays(transitions, sums, reward_range=bounds))


def _column(file: Table, name: str) -> int:
    if len(found := _matches(file.header, COLUMNS[name])) == 1:
        return found[0]
    used = {index for groups in COLUMNS.values() for index in _matches(file.header, groups)}
    close = nearest(name, [column_key(x) for i, x in enumerate(file.header) if i not in used])
    raise file.error(
        file.header_line,
        f"the header must name each of {', '.join(COLUMNS)} once, but has {len(found)} of {name}"
        + (f"; rename {close!r}?" if close else ""),
    )


def _flags(file: Table, lines: list[int], name: str, cells: list[str]) -> list[bool]:
    meanings = {
        cell: _FLAGS.get(re.sub(r"[.,]0+$", "", cell.lower())) for cell in dict.fromkeys(cells)
    }
    for cell, meaning in meanings.items():
        if meaning is None:
            raise file.error(
                lines[cells.index(cell)], f"{cell[:40]!r} under {name!r} is not true or false"
            )
    return [bool(meanings[cell]) for cell in cells]
