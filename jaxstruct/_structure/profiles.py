"""Sorted transition profiles, and the similarity of two pairs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, random, rows
from jaxstruct._core.fusion import stored
from jaxstruct._core.pytree import PyTree
from jaxstruct._mdp.counts import Counts, frequencies, one_table
from jaxstruct._mdp.model import MDP, one_mdp, unit_rewards

TOLERANCE = 1e-6


class Profiles(PyTree):
    """Each pair's successors from likeliest to least. Past rank W every profile is zero.

    Attributes:
        states: [S, A, W] the profile mapping σ: distinct states, by rank.
        probabilities: [S, A, W] their true or observed probabilities, falling.
    """

    states: Array
    probabilities: Array


def sort_profiles(
    key: Array, table: MDP | Counts, *, highest_index_first: bool = False
) -> Profiles:
    """Sort each pair's true or observed transition probabilities.

    Ties are broken at random. States of probability zero tie over all S states, so the ranks past
    a pair's known successors say nothing about the true MDP.

    Args:
        highest_index_first: Break ties by state number instead, as the C-UCRL authors' code does.
            The result then depends on how states are numbered.
    """
    table = one_mdp(table) if isinstance(table, MDP) else one_table(table)
    return _sort_profiles(random.as_key(key), table, highest_index_first)


@functools.partial(jax.jit, static_argnums=2)
def _sort_profiles(key: Array, table: MDP | Counts, highest_index_first: bool) -> Profiles:
    weights = table.probabilities if isinstance(table, MDP) else table.transitions
    # In one fixed order first, so that the draws below do not depend on how rows were laid out.
    states = table.successors
    if isinstance(table, MDP):
        weights, states = rows.sort_descending(weights, states, states)
    width = min(weights.shape[-1], table.n_states)
    weights, states = weights[..., :width], states[..., :width]
    unused = table.n_states - jnp.arange(width, dtype=jnp.int32)
    if highest_index_first:
        ties, picks = -states, unused - 1
    else:
        ties, noise = (random.table_bits(key, weights.shape, word) for word in (0, 1))
        picks = (noise % unused.astype(jnp.uint32)).astype(jnp.int32)
    states = stored(rows.sort_descending(weights, ties, states)[1])
    states = rows.from_ranks(jnp.where(weights > 0, rows.to_ranks(states), picks))
    if isinstance(table, Counts):
        weights = frequencies(weights, rows.total(weights))
    return Profiles(states=stored(states), probabilities=weights)


def sorted_weights(weights: Array) -> Array:
    """Each row's weights, falling."""
    return rows.sort_descending(weights, weights, weights)[0]


def similar(
    mdp: MDP, first: Any, second: Any, *, profile_gap: ArrayLike = 0.0, reward_gap: ArrayLike = 0.0
) -> Array:
    """Whether two (state, action) pairs are ε-similar: Definition 16 of Asadi (2022).

    Their sorted profiles must be within `profile_gap` in L1, and their mean rewards within
    `reward_gap` in the MDP's units, each with 1e-6 to spare. States and actions may be arrays,
    which broadcast.

    >>> from jaxstruct import envs
    >>> bool(similar(envs.river_swim(6), (1, 1), (4, 1)))
    True
    """
    mdp = one_mdp(mdp)
    u, v = (
        (checks.indices("state", s, mdp.n_states), checks.indices("action", a, mdp.n_actions))
        for s, a in (first, second)
    )
    profiles, rewards = sorted_weights(mdp.probabilities), unit_rewards(mdp)
    span = mdp.reward_range[1] - mdp.reward_range[0]
    profile_gap = checks.non_negative("profile_gap").or_nan(profile_gap)
    reward_gap = checks.non_negative("reward_gap").or_nan(reward_gap) / span
    return (rows.total(abs(profiles[u] - profiles[v])) <= profile_gap + TOLERANCE) & (
        abs(rewards[u] - rewards[v]) <= reward_gap + TOLERANCE
    )
