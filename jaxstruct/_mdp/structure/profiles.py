"""Sorted transition profiles, and the similarity and equivalence of pairs that they define."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, materialize, random, rows
from jaxstruct._core.host import call_on_host
from jaxstruct._mdp.counts import Counts, checked_counts, frequencies
from jaxstruct._mdp.model import MDP, centred, checked_mdp, is_valid, unit_rewards
from jaxstruct._mdp.rewards import to_unit

TOLERANCE = 1e-6
BOTH, TRANSITIONS = "both", "transitions"  # what the members of a class have in common


def checked_by(by: object) -> str:
    if not (isinstance(by, str) and by in (BOTH, TRANSITIONS)):
        raise checks.InputError(f'by must be "{BOTH}" or "{TRANSITIONS}", not {by!r}')
    return by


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
    """Sort each pair's successors from likeliest to least, by true or observed probability.

    Ties are broken at random. States of probability zero tie over all S states, so the ranks past a
    pair's known successors say nothing about the true MDP.

    Args:
        key: Breaks the ties.
        table: An MDP for the true profiles, or counts for the empirical ones.
        highest_index_first: Break ties by state number instead, as the C-UCRL authors' code does.
            The result then depends on how states are numbered.

    Returns:
        The [S, A, W] states by rank, and their probabilities.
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
    mdp: MDP,
    first: tuple[ArrayLike, ArrayLike],
    second: tuple[ArrayLike, ArrayLike],
    *,
    profile_gap: ArrayLike = 0.0,
    reward_gap: ArrayLike = 0.0,
) -> Array:
    r"""Whether two pairs are ε-similar: Definition 16 of Asadi (2022).

    With $\sigma$ each pair's order of successors from likeliest to least, that is

    $$\lVert p(\sigma_{s,a}(\cdot) \mid s, a) - p(\sigma_{s',a'}(\cdot) \mid s', a') \rVert_1
    \le \epsilon_p \quad \text{and} \quad \lvert r(s, a) - r(s', a') \rvert \le \epsilon_r.$$

    Each test has 1e-6 to spare. An unavailable pair is similar to none.

    Args:
        mdp: The MDP.
        first: A (state, action). Both may be arrays, which broadcast.
        second: The other (state, action).
        profile_gap: $\epsilon_p$.
        reward_gap: $\epsilon_r$, in the MDP's units.

    Returns:
        A boolean, or an array of them.

    Examples:
        >>> from jaxstruct import envs
        >>> bool(similar(envs.river_swim(6), (1, 1), (4, 1)))
        True
    """
    mdp = centred(checked_mdp(mdp))
    for name, pair in (("first", first), ("second", second)):
        if not (np.iterable(pair) and len(pair) == 2):
            raise checks.InputError(f"{name} must be a pair (state, action), not {pair!r}")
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


def exact_classes(mdp: MDP, *, tolerance: ArrayLike = TOLERANCE, by: str = BOTH) -> Array:
    """Find the classes of pairs that have equal sorted profiles and equal mean rewards.

    This is Definition 17 of Asadi (2022). It runs on the host, as `solve` does.

    Args:
        mdp: The MDP.
        tolerance: Any two members of a class are this close in their probabilities at each rank,
            and in their rewards, rescaled to [0, 1]. Where close values form a longer chain, it is
            cut at wide gaps, so two pairs that are this close can fall in different classes.
        by: "transitions" compares the profiles alone, and not the rewards.

    Returns:
        [S, A] labels from 0 to C − 1, numbered by first appearance. Unavailable pairs get −1, as do
        all those of an invalid traced MDP.

    Examples:
        >>> from jaxstruct import envs
        >>> int(exact_classes(envs.river_swim(25, ergodic=True)).max()) + 1
        6
    """
    with checks.at_once_if_known(mdp, tolerance):  # or each call under `jit` would need the host
        mdp = centred(checked_mdp(mdp))
        tolerance = checks.non_negative("tolerance").scalar(tolerance)
        rewards = checks.in_numpy_if_known(mdp.rewards)
        if checked_by(by) == TRANSITIONS:
            rewards = checks.array_module(rewards).where(rewards == -np.inf, rewards, 0)
        arrays = is_valid(mdp), tolerance, mdp.probabilities, rewards, mdp.reward_range
    arrays = lax.stop_gradient(arrays) if checks.is_traced(arrays) else arrays
    return call_on_host(_exact_classes, (("labels", mdp.rewards.shape, int),), *arrays)["labels"]


def _exact_classes(
    valid: np.ndarray,
    tolerance: np.ndarray,
    probabilities: np.ndarray,
    rewards: np.ndarray,
    reward_range: np.ndarray,
) -> dict[str, np.ndarray]:
    """Split classes by one feature at a time, which takes a sort each and no [pair, pair] table."""
    classes, pairs = np.full(rewards.shape, -1), math.prod(rewards.shape[-2:])
    used = (rewards > -np.inf) & (valid & (tolerance >= 0))[..., None, None]
    if not used.any():
        return {"labels": classes}
    labels = member = np.flatnonzero(used) // pairs  # of a batch, whose MDPs share no class
    scaled = to_unit(rewards[used], reward_range.reshape(-1, 2)[member].T)
    for feature in (scaled, *np.sort(probabilities[used]).T[::-1]):
        labels = _split(labels, feature, tolerance.ravel()[member])
    labels = np.unique(labels, return_index=True)[1].argsort().argsort()[labels]
    classes[used] = labels - labels[np.searchsorted(member, member)]
    return {"labels": classes}


def _split(labels: np.ndarray, feature: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Split classes until none spans more than `tolerance` in a feature.

    Cut first at every gap wider than that. Cut a run that is still too long at a wide gap near its
    middle, which keeps together values that only rounding parts.
    """
    order = np.lexsort((feature, labels))
    values, tolerance = feature[order].astype(float), tolerance[order]
    gaps = np.diff(values, prepend=values[0])
    begins = (np.diff(labels[order], prepend=-1) != 0) | (gaps > tolerance)
    while True:
        run, starts = begins.cumsum() - 1, np.flatnonzero(begins)
        low, high = values[starts][run], np.maximum.reduceat(values, starts)[run]
        can_cut = (high - low > tolerance) & (gaps > 0) & ~begins
        if not can_cut.any():
            return run[order.argsort()]
        merit = np.where(can_cut, gaps * (values - low) * (high - values + gaps), -1)
        begins |= can_cut & (merit == np.maximum.reduceat(merit, starts)[run])
