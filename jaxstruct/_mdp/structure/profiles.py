"""Sorted transition profiles, and the similarity and equivalence of pairs that they define."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, materialize, random, rows
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import Counts, checked_counts, frequencies
from jaxstruct._mdp.model import MDP, centred, checked_mdp, is_valid, unit_rewards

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
    table = checked_mdp(table) if isinstance(table, MDP) else checked_counts(table)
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
    states = materialize(rows.sort_descending(weights, ties, states)[1])
    states = rows.from_ranks(jnp.where(weights > 0, rows.to_ranks(states), picks))
    if isinstance(table, Counts):
        weights = frequencies(weights, rows.total(weights))
    return Profiles(states=materialize(states), probabilities=weights)


def sorted_weights(weights: Array) -> Array:
    """Return each row's weights in falling order."""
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
    mdp = centred(checked_mdp(mdp))
    u, v = (
        (checks.indices("state", s, mdp.n_states), checks.indices("action", a, mdp.n_actions))
        for s, a in (first, second)
    )
    profiles, rewards = sorted_weights(mdp.probabilities), unit_rewards(mdp)
    span = mdp.reward_range[1] - mdp.reward_range[0]
    profile_gap = checks.non_negative("profile_gap").or_nan(profile_gap)
    reward_gap = checks.non_negative("reward_gap").or_nan(reward_gap) / span
    close = rows.total(abs(profiles[u] - profiles[v])) <= profile_gap + TOLERANCE
    close &= abs(rewards[u] - rewards[v]) <= reward_gap + TOLERANCE
    return close & mdp.available[u] & mdp.available[v]


def exact_classes(mdp: MDP, *, tolerance: ArrayLike = TOLERANCE) -> Array:
    """[S, A] labels 0..C−1 of the pairs with equal sorted profiles and mean rewards.

    This is Definition 17 of Asadi (2022). Rewards, rescaled to [0, 1], and the probabilities at
    each rank count as equal when steps of at most `tolerance` link them. Classes are numbered by
    first appearance. Unavailable pairs get −1, as do all those of an invalid traced MDP.

    >>> from jaxstruct import envs
    >>> int(exact_classes(envs.river_swim(25, ergodic=True)).max()) + 1
    6
    """
    return _exact_classes(checked_mdp(mdp), checks.non_negative("tolerance").scalar(tolerance))


@jax.jit
def _exact_classes(mdp: MDP, tolerance: Array) -> Array:
    """Split classes by one feature at a time, which takes a sort each and no [pair, pair] table."""
    rewards = jnp.where(mdp.available, unit_rewards(mdp), 2 + tolerance)  # so they link no others
    features = jnp.dstack([rewards, sorted_weights(mdp.probabilities)])
    pair = partitions.singletons((mdp.rewards.size,))

    def split(labels: Array, feature: Array) -> tuple[Array, None]:
        labels, feature, order = lax.sort((labels, feature, pair), num_keys=2)
        breaks = (labels != jnp.roll(labels, 1)) | (feature - jnp.roll(feature, 1) > tolerance)
        return pair.at[order].set(jnp.cumsum(breaks.at[0].set(False), dtype=jnp.int32)), None

    labels, _ = lax.scan(split, jnp.zeros_like(pair), features.reshape(pair.size, -1).T)
    valid = is_valid(mdp) & (tolerance >= 0)
    return jnp.where(
        valid, partitions.renumber(labels.reshape(mdp.rewards.shape), mdp.available), -1
    )
