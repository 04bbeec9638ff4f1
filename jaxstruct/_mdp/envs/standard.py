"""The standard MDPs: RiverSwim, grid worlds, random MDPs and the hard two-state ones."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, random, rows
from jaxstruct._core.limits import HORIZON
from jaxstruct._mdp import limits
from jaxstruct._mdp.envs import grid
from jaxstruct._mdp.model import MDP

ROOM_SIZE, RANDOM_WIDTH = 7, 3
_LEFT_REWARD = checks.in_unit_interval("left_reward")


def river_swim(
    n_states: int, *, ergodic: bool = False, left_reward: ArrayLike = 0.005, bernoulli: bool = False
) -> MDP:
    """RiverSwim (Strehl and Littman, 2008), as Asadi (2022) uses it.

    The states form a chain, and a run starts in the first. Action 0, LEFT, always moves left.
    Action 1, RIGHT, moves right with probability 0.4, stays with 0.55 and moves left with 0.05. A
    move off either end stays put. LEFT pays a little in the first state, and RIGHT pays 1 in the
    last, so a learner must swim a long way against the current to find the best reward.

    Args:
        n_states: The length of the chain.
        ergodic: Let LEFT slip to the right with probability 0.1, except from the last state.
        left_reward: What LEFT pays in the first state, from 0 to 1.
        bernoulli: Draw each reward as 0 or 1, with the same mean.

    Returns:
        An MDP with `n_states` states and 2 actions.
    """
    size = checks.whole_number("n_states", n_states, 1, limits.STATES)
    neighbours = np.clip(np.arange(size)[:, None, None] + [-1, 0, 1], 0, size - 1)
    probabilities = np.tile([[1, 0, 0], [0.05, 0.55, 0.4]], (size, 1, 1))
    if ergodic:
        probabilities[:-1, 0] = 0.9, 0, 0.1
    rewards = np.zeros((size, 2), jnp.result_type(float))
    rewards[-1, 1] = 1
    is_first = np.arange(2 * size).reshape(size, 2) == 0
    paid = checks.in_numpy_if_known(_LEFT_REWARD.scalar(left_reward))
    rewards = checks.array_module(paid).where(is_first, paid, rewards)
    successors = np.broadcast_to(neighbours, probabilities.shape)
    return MDP.from_successors(successors, probabilities, rewards, bernoulli=bernoulli)


def grid_world(text: str, *, bernoulli: bool = False, slip: ArrayLike = grid.SLIP) -> MDP:
    """A grid world from a map of `#` (wall), `.` (floor), `S` (start) and `G` (goal).

    Actions 0 to 3 are up, down, left and right. A move goes as intended with probability 1 −
    `slip`, stays in place with `slip` / 2, and goes to each side with `slip` / 4. A move into a
    wall or off the map stays put. Any action in a goal pays 1 and returns to the start.

    Args:
        text: The map, with rows of equal length, one start and at least one goal. Blank lines and a
            common indentation are ignored.
        bernoulli: Draw each reward as 0 or 1, with the same mean.
        slip: The probability that a move does not go as intended.

    Returns:
        An MDP with 4 actions. Its states are the free cells in reading order, and their coordinates
        are the row and the column.

    Examples:
        >>> grid_world('''
        ...     S.#
        ...     ..G
        ... ''').n_states
        5
    """
    return grid.grid_mdp(grid.read_map(text), bernoulli, slip)


def two_room(size: int = ROOM_SIZE, *, bernoulli: bool = False, slip: ArrayLike = grid.SLIP) -> MDP:
    """The `grid_world` of two rooms and one door, with the start and the goal in far corners.

    Args:
        size: The cells on each side of the square, outer wall included; from 5 to 316.
        bernoulli: Draw each reward as 0 or 1, with the same mean.
        slip: The probability that a move does not go as intended.

    Returns:
        An MDP with 4 actions, and 21 states at the default size.
    """
    return grid_world(grid.room_map(size, four=False), bernoulli=bernoulli, slip=slip)


def four_room(
    size: int = ROOM_SIZE, *, bernoulli: bool = False, slip: ArrayLike = grid.SLIP
) -> MDP:
    """The `grid_world` of four rooms and four doors.

    At the default size its map is:

        #######
        #S.#..#
        #.....#
        #.###.#
        #..#..#
        #....G#
        #######

    Args:
        size: The cells on each side of the square, outer wall included; from 5 to 316.
        bernoulli: Draw each reward as 0 or 1, with the same mean.
        slip: The probability that a move does not go as intended.

    Returns:
        An MDP with 4 actions, and 20 states at the default size.
    """
    return grid_world(grid.room_map(size, four=True), bernoulli=bernoulli, slip=slip)


def random_mdp(
    key: Array,
    n_states: int,
    n_actions: int,
    n_classes: int | None = None,
    *,
    width: int = RANDOM_WIDTH,
    bernoulli: bool = False,
) -> MDP:
    """A random communicating MDP with planted classes of equivalent pairs.

    The classes have equal sizes, up to one pair. Each has a profile that is uniform on the simplex,
    and a mean reward from its own share of [0, 1]. Each pair has its own successors. The likeliest
    ones of action 0 form a cycle through all states, which makes the MDP communicate.

    Args:
        key: Decides the MDP.
        n_states: S.
        n_actions: A.
        n_classes: From 1 to S·A. By default each pair is its own class.
        width: The number of successors of each pair, or S if that is less.
        bernoulli: Draw each reward as 0 or 1, with the same mean.

    Returns:
        An MDP that starts in state 0.
    """
    states = checks.whole_number("n_states", n_states, 1, limits.STATES)
    actions = checks.whole_number("n_actions", n_actions, 1, limits.ENTRIES)
    width = min(checks.whole_number("width", width, 1, limits.ENTRIES), states)
    limits.check_table(states, actions, width)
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


def hard_mdp(
    n_actions: int,
    horizon: float,
    *,
    best: int | None = 0,
    delta0: float = 0.25,
    delta1: float = 0.25,
) -> MDP:
    r"""The two-state MDP behind the lower bound on regret in the slides of Li (2020).

    State 0 pays 0, and state 1 pays 1. Every action leaves state 0 with probability $\delta_0$, and
    state 1 with $\delta_1$, except that one action leaves it with $\delta_1 - \epsilon$. The gap is
    the one that is hardest to exploit in $T$ steps:

    $$\epsilon = \sqrt{\frac{\delta_1 A}{8 \theta T}}, \qquad
    \theta = \frac{\delta_0}{\delta_0 + \delta_1}.$$

    `lower_bounds.mdp_average_regret` is the bound. No argument may be traced.

    Args:
        n_actions: A, at least 2.
        horizon: T. It must be long enough that the gap is at most `delta1`.
        best: The better action, or None for the instance with no gap.
        delta0: The probability of leaving state 0.
        delta1: The probability of leaving state 1, at most `delta0`.

    Returns:
        An MDP that starts in state 0.

    Examples:
        >>> hard_mdp(4, 1600).dense()[1, :2, 0].tolist() == [np.float32(0.2375), 0.25]
        True
    """
    actions = checks.whole_number("n_actions", n_actions, 2, limits.ENTRIES // 4)
    steps = checks.whole_number("horizon", horizon, 1, HORIZON)
    checks.positive("delta1").scalar(delta1)
    checks.in_unit_interval("delta0").scalar(delta0)
    if delta1 > delta0:
        raise checks.InputError(f"delta1 must be at most delta0, {delta0}, not {delta1}")
    shortest = actions * (delta0 + delta1) / (8 * delta0 * delta1)
    if steps < shortest:
        raise checks.InputError(
            f"horizon must be at least {math.ceil(shortest):,}, or the gap would exceed delta1"
        )
    leave = np.repeat([[delta0], [delta1]], actions, 1).astype(float)
    if best is not None:
        gap = delta1 * math.sqrt(shortest / steps)
        leave[1, checks.whole_number("best", best, 0, actions - 1)] -= gap
    moves = np.broadcast_to([[[1, 0]], [[0, 1]]], (2, actions, 2))
    return MDP.from_successors(moves, np.dstack([leave, 1 - leave]), moves[..., 1])
