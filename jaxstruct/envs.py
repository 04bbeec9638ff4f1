"""Standard environments. With `bernoulli=True`, rewards are 0 or 1 with the same means."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, limits, random, rows
from jaxstruct._mdp import grid
from jaxstruct._mdp.gym import from_gymnasium
from jaxstruct._mdp.hard import hard_mdp
from jaxstruct._mdp.model import MDP

__all__ = [
    "four_room",
    "from_gymnasium",
    "grid_world",
    "hard_mdp",
    "random_mdp",
    "river_swim",
    "two_room",
]

_LEFT_REWARD = checks.in_unit_interval("left_reward")


def river_swim(
    n_states: int, *, ergodic: bool = False, left_reward: ArrayLike = 0.005, bernoulli: bool = False
) -> MDP:
    """RiverSwim (Strehl and Littman, 2008), as Asadi (2022) uses it.

    Action 0, LEFT, always moves left; in the ergodic version it slips right one time in ten,
    except from the last state. Action 1, RIGHT, moves right with probability 0.4, left with 0.05,
    and otherwise stays. LEFT pays `left_reward` in the first state and RIGHT pays 1 in the last.
    """
    size = checks.whole_number("n_states", n_states, 1, limits.STATES)
    neighbours = np.clip(np.arange(size)[:, None, None] + [-1, 0, 1], 0, size - 1)
    probabilities = np.tile([[1, 0, 0], [0.05, 0.55, 0.4]], (size, 1, 1))
    if ergodic:
        probabilities[:-1, 0] = 0.9, 0, 0.1
    rewards = jnp.zeros((size, 2)).at[0, 0].set(_LEFT_REWARD.scalar(left_reward)).at[-1, 1].set(1)
    successors = np.broadcast_to(neighbours, probabilities.shape)
    return MDP.from_successors(successors, probabilities, rewards, bernoulli=bernoulli)


def grid_world(text: str, *, bernoulli: bool = False) -> MDP:
    """A grid world from a map of # (wall), . (floor), S (start) and G (goal).

    States are the free cells in reading order. Actions 0 to 3 are up, down, left and right: 0.8
    as intended, 0.05 to each side, 0.1 in place; a move into a wall or off the map stays put.
    Any action in a goal pays 1 and returns to the start.

    >>> grid_world('''
    ...     S.#
    ...     ..G
    ... ''').n_states
    5
    """
    return grid.grid_mdp(grid.read_map(text), bernoulli)


def two_room(size: int = 7, *, bernoulli: bool = False) -> MDP:
    """Two rooms and one door, in a square of `size` cells a side, outer wall included."""
    return grid_world(grid.room_map(size, four=False), bernoulli=bernoulli)


def four_room(size: int = 7, *, bernoulli: bool = False) -> MDP:
    """Four rooms and four doors, in a square of `size` cells a side, outer wall included."""
    return grid_world(grid.room_map(size, four=True), bernoulli=bernoulli)


def random_mdp(
    key: Array,
    n_states: int,
    n_actions: int,
    n_classes: int | None = None,
    *,
    width: int = 3,
    bernoulli: bool = False,
) -> MDP:
    """A random communicating MDP with `n_classes` planted classes, by default one per pair.

    Classes have equal sizes, up to one pair. Each has a profile over min(`width`, S) successors,
    uniform on the simplex, and a reward from its own share of [0, 1]. Each pair has its own
    successors. Action 0's likeliest ones form a cycle through all states.
    """
    states = checks.whole_number("n_states", n_states, 1, limits.STATES)
    actions = checks.whole_number("n_actions", n_actions, 1, limits.ENTRIES)
    width = min(checks.whole_number("width", width, 1, limits.ENTRIES), states)
    checks.table_size(states, actions, width)
    pairs = states * actions
    classes = pairs if n_classes is None else checks.whole_number("n_classes", n_classes, 1, pairs)
    tables = _random_tables(random.as_key(key), states, actions, classes, width)
    return MDP.from_successors(*tables, bernoulli=bernoulli)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _random_tables(
    key: Array, states: int, actions: int, classes: int, width: int
) -> tuple[Array, Array, Array]:
    keys = jax.random.split(key, 5)
    label = (jax.random.permutation(keys[0], states * actions) % classes).reshape(states, actions)
    weights = jnp.sort(jax.random.exponential(keys[1], (classes, width)) + 1e-6, descending=True)
    rewards = jnp.arange(classes) + jax.random.uniform(
        keys[2], (classes,), minval=0.25, maxval=0.75
    )
    tour = jax.random.permutation(keys[3], states).astype(jnp.int32)
    ranks = jax.random.randint(
        keys[4], (states, actions, width), 0, states - jnp.arange(width), jnp.int32
    )
    successors = rows.from_ranks(ranks.at[tour, 0, 0].set(jnp.roll(tour, -1)))
    return successors, (weights / weights.sum(-1, keepdims=True))[label], rewards[label] / classes
