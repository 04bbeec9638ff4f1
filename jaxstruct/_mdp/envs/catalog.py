"""The environments that commands and studies know by name."""

import re
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxstruct._core import checks, limits, names
from jaxstruct._mdp.envs import grid, gym, standard
from jaxstruct._mdp.model import MDP


def _random_mdp(
    states: int,
    actions: int,
    *,
    env_seed: int = 0,
    n_classes: int | None = None,
    width: int = standard.RANDOM_WIDTH,
    bernoulli: bool = False,
) -> MDP:
    key = jax.random.key(checks.whole_number("env_seed", env_seed, 0, limits.SEED))
    return standard.random_mdp(key, states, actions, n_classes, width=width, bernoulli=bernoulli)


ENVIRONMENTS: dict[str, Callable[..., MDP]] = {
    "riverswim-N": standard.river_swim,
    "ergodic-riverswim-N": partial(standard.river_swim, ergodic=True),
    "two-room": standard.two_room,
    "two-room-N": standard.two_room,
    "four-room": standard.four_room,
    "four-room-N": standard.four_room,
    "random-NxN": _random_mdp,
    "hard-N": standard.hard_mdp,
}
OTHERS = "gym:NAME, an .npz file, or a map in a .txt or .map file"


def _split(name: str) -> tuple[str, list[int]]:
    """Split a name such as random-20x3 into its pattern, random-NxN, and its sizes."""
    sized = re.fullmatch(r"(.+)-([0-9]{1,30}(x[0-9]{1,30})?)", names.normalize(name))
    if not sized:
        return names.normalize(name), []
    sizes = [int(size) for size in sized[2].split("x")]
    return f"{sized[1]}-{'x'.join('N' * len(sizes))}", sizes


def spelling(name: str) -> str:
    """The name as the catalog spells it, if it is there."""
    return names.normalize(name) if _split(name)[0] in ENVIRONMENTS else name.strip()


def room_cells(name: str) -> np.ndarray | None:
    """The map of a named room, or None for another kind of environment."""
    pattern, sizes = _split(name)
    if pattern not in ENVIRONMENTS or "room" not in pattern:
        return None
    return grid.read_map(grid.room_map(*sizes or [standard.ROOM_SIZE], four="four" in pattern))


def environment(name: str) -> Callable[..., MDP]:
    """The function that builds a named environment from its options."""
    if name.lower().startswith("gym:"):
        return partial(gym.from_gymnasium, name[4:].strip())
    pattern, sizes = _split(name)
    if pattern not in ENVIRONMENTS:
        raise names.unknown("environment", name, ENVIRONMENTS, f" (N is a size), {OTHERS}")
    return partial(ENVIRONMENTS[pattern], *sizes)
