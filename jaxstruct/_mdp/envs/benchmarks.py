"""The field's benchmarks of exploration: DeepSea, SixArms and Garnet."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core import checks, random, rows
from jaxstruct._mdp import limits
from jaxstruct._mdp.model import MDP

_DEEPEST = 446  # keeps the triangle under the limit on states


def deep_sea(n: int, key: Array | None = None, *, bernoulli: bool = False) -> MDP:
    """DeepSea (Osband et al., 2019): only `n` moves to the right in a row find the treasure.

    The states are a triangle of `n` rows. Each step goes down a row, and to the left or the right;
    from the last row it returns to the top. Left pays 0.01 / `n`, and right in the last state pays
    1.

    A run reports its `time_to_solve`, also under `episodic(deep_sea(n), n)`. As in bsuite, that is
    the number of steps until fewer than 90% of the attempts so far have missed the treasure. It is
    one more than the horizon if that never happens.

    Args:
        n: The number of rows, at most 446.
        key: Decides in each state which action goes right; key 0 by default.
        bernoulli: Draw each reward as 0 or 1, with the same mean.

    Returns:
        An MDP with n (n + 1) / 2 states, in reading order, and 2 actions. The coordinates are the
        row and the column.
    """
    n = checks.whole_number("n", n, 1, _DEEPEST)
    depth, column = np.tril_indices(n)
    below = (depth + 1) * (depth + 2) // 2
    successors = (
        np.c_[below + np.maximum(column - 1, 0), below + column + 1] * (depth < n - 1)[:, None]
    )
    rewards = np.tile([0.01 / n, 0], (depth.size, 1))
    rewards[-1, 1] = 1
    key = random.as_key(jax.random.key(0) if key is None else key)
    swapped = random.table_bits(key, (depth.size, 1)) % 2 == 1
    moves, paid = (jnp.where(swapped, x[:, ::-1], x) for x in (successors, rewards))
    mdp = MDP.from_successors(
        moves[..., None],
        np.ones((*paid.shape, 1)),
        paid,
        bernoulli=bernoulli,
        coordinates=np.c_[depth, column],
    )
    return dataclasses.replace(mdp, attempt_length=n)


def six_arms(*, bernoulli: bool = False) -> MDP:
    """SixArms (Strehl and Littman, 2008): six rooms, of which the best is the hardest to enter.

    From the hub, state 0, action i reaches room i + 1 with probability 1, 0.15, 0.1, 0.05, 0.03 or
    0.01. In each room some actions stay, and the others return to the hub. Staying pays 50, 133,
    300, 800, 1,660 or 6,000, which are here divided by 6,000.

    Args:
        bernoulli: Draw each reward as 0 or 1, with the same mean.

    Returns:
        An MDP with 7 states and 6 actions.
    """
    transitions, rewards = np.zeros((7, 6, 7)), np.zeros((7, 6))
    arms, chances = np.arange(6), np.array([1, 0.15, 0.1, 0.05, 0.03, 0.01])
    transitions[0, arms, arms + 1], transitions[0, :, 0] = chances, 1 - chances
    stays = np.eye(6, dtype=bool)
    stays[0] = arms != 4
    transitions[arms + 1, :, arms + 1], transitions[1:, :, 0] = stays, ~stays
    rewards[1:] = stays * np.c_[[50, 133, 300, 800, 1660, 6000]] / 6000
    return MDP.from_arrays(transitions, rewards, bernoulli=bernoulli)


def garnet(
    key: Array, n_states: int, n_actions: int, branching: int, *, bernoulli: bool = False
) -> MDP:
    """A random Garnet MDP (Archibald, McKinnon and Thomas, 1995).

    Each pair has distinct uniform successors, probabilities from sorted uniform cuts of the unit
    interval, and a uniform mean reward.

    Args:
        key: Decides the MDP.
        n_states: S.
        n_actions: A.
        branching: The number of successors of each pair, from 1 to S.
        bernoulli: Draw each reward as 0 or 1, with the same mean.

    Returns:
        An MDP that starts in state 0. It need not be communicating.
    """
    states = checks.whole_number("n_states", n_states, 1, limits.STATES)
    actions = checks.whole_number("n_actions", n_actions, 1, limits.ENTRIES)
    width = checks.whole_number("branching", branching, 1, states)
    limits.check_table(states, actions, width)
    return MDP.from_successors(
        *_garnet_tables(random.as_key(key), states, actions, width), bernoulli=bernoulli
    )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _garnet_tables(key: Array, states: int, actions: int, width: int) -> tuple[Array, Array, Array]:
    keys, shape = jax.random.split(key, 3), (states, actions, width)
    ranks = jax.random.randint(keys[0], shape, 0, states - jnp.arange(width), jnp.int32)
    cuts = jnp.sort(jax.random.uniform(keys[1], (states, actions, width - 1)))
    chances = jnp.diff(jnp.pad(cuts, [(0, 0), (0, 0), (1, 1)], constant_values=(0, 1)))
    return rows.from_ranks(ranks), chances, jax.random.uniform(keys[2], shape[:2])
