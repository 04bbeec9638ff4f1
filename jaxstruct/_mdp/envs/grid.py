"""Text maps: reading them, drawing the standard rooms, and turning them into dynamics."""

import textwrap

import numpy as np
from jax.typing import ArrayLike

from jaxstruct._core import checks
from jaxstruct._core.checks import InputError, first, whole_number, within_limit
from jaxstruct._mdp import limits
from jaxstruct._mdp.model import MDP

MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])  # up, down, left, right
_SIDES = np.array([(2, 3), (2, 3), (0, 1), (0, 1)])
SLIP = 0.2
_LARGEST_SIDE = 316  # keeps a room under the limit on states
LONGEST_TEXT = 100 * limits.STATES


def read_map(text: str) -> np.ndarray:
    """Return the map as a rectangle of the characters # . S G."""
    checks.expect_type("a map", text, str, "text, so read its file first")
    within_limit("the length of the map", len(text), LONGEST_TEXT)
    lines = [line.rstrip() for line in text.removeprefix("\ufeff").splitlines()]
    dedented = textwrap.dedent("\n".join(lines)).split("\n")
    numbered = [(number, line) for number, line in enumerate(dedented, 1) if line]
    if not numbered:
        raise InputError("the map is empty")
    for number, line in numbered:
        if unknown := [character for character in line if character not in "#.SGsg"]:
            raise InputError(
                f"map line {number}, column {line.index(unknown[0]) + 1}: {unknown[0]!r} is none "
                "of # (wall), . (floor), S (start) and G (goal)"
            )
        if len(line) != len(numbered[0][1]):
            raise InputError(
                f"map line {number} has {len(line)} cells, but line {numbered[0][0]} has "
                f"{len(numbered[0][1])}"
            )
    cells = np.array([list(line.upper()) for _, line in numbered])
    if (starts := (cells == "S").sum()) != 1:
        raise InputError(f"a map needs exactly one start S, not {starts}")
    if not (cells == "G").any():
        raise InputError("a map needs at least one goal G")
    return cells


def room_map(size: int, *, four: bool) -> str:
    """A square of `size` cells a side, outer wall included, cut into two or four rooms."""
    size = whole_number("size", size, 5, _LARGEST_SIDE)
    cells = np.pad(np.full((size - 2, size - 2), "."), 1, constant_values="#")
    middle = size // 2
    cells[:, middle] = "#"
    if four:
        far = (middle + size) // 2
        cells[middle, :] = "#"
        cells[[(middle + 1) // 2, far], middle] = cells[middle, [middle // 2, far]] = "."
    else:
        cells[middle, middle] = "."
    cells[1, 1], cells[-2, -2] = "S", "G"
    return "\n".join(map("".join, cells))


def grid_mdp(cells: np.ndarray, bernoulli: bool = False, slip: ArrayLike = SLIP) -> MDP:
    checks.in_unit_interval("slip").scalar(slip)
    xp, slip = checks.array_module(slip), checks.numbers("slip", slip)
    cells = np.pad(cells, 1, constant_values="#")
    places = np.argwhere(cells != "#")
    within_limit("the number of states", len(places), limits.STATES)
    state = np.arange(len(places))
    number = np.full(cells.shape, -1)
    number[tuple(places.T)] = state
    neighbour = number[tuple(np.moveaxis(places[:, None] + MOVES, -1, 0))]
    arrival = np.where(neighbour < 0, state[:, None], neighbour)
    stay = np.broadcast_to(state[:, None], arrival.shape)
    successors = np.dstack([arrival, stay, arrival[:, _SIDES]])
    start, is_goal = number[first(cells == "S")], cells[tuple(places.T)] == "G"
    successors[is_goal] = start
    probabilities = xp.broadcast_to(
        xp.stack([1 - slip, slip / 2, slip / 4, slip / 4]), successors.shape
    )
    rewards = np.broadcast_to(is_goal[:, None], arrival.shape)
    return MDP.from_successors(
        successors, probabilities, rewards, start, bernoulli=bernoulli, coordinates=places - 1
    )
