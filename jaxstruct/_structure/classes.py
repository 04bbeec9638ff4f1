"""The exact equivalence classes of a known MDP."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import checks, segments
from jaxstruct._mdp.model import MDP, is_valid, one_mdp, unit_rewards
from jaxstruct._structure.profiles import TOLERANCE, sorted_weights


def exact_classes(mdp: MDP, *, tolerance: ArrayLike = TOLERANCE) -> Array:
    """[S, A] labels 0..C−1 of the pairs with equal sorted profiles and mean rewards.

    This is Definition 17 of Asadi (2022). Rewards, rescaled to [0, 1], and the probabilities at
    each rank count as equal when steps of at most `tolerance` link them. Classes are numbered by
    first appearance. An invalid traced MDP gives −1.

    >>> from jaxstruct import envs
    >>> int(exact_classes(envs.river_swim(25, ergodic=True)).max()) + 1
    6
    """
    return _exact_classes(one_mdp(mdp), checks.non_negative("tolerance").scalar(tolerance))


@jax.jit
def _exact_classes(mdp: MDP, tolerance: Array) -> Array:
    """Split classes by one feature at a time, which takes a sort each and no [pair, pair] table."""
    features = jnp.dstack([unit_rewards(mdp), sorted_weights(mdp.probabilities)])
    pair = segments.singletons((mdp.rewards.size,))

    def split(labels: Array, feature: Array) -> tuple[Array, None]:
        labels, feature, order = lax.sort((labels, feature, pair), num_keys=2)
        breaks = (labels != jnp.roll(labels, 1)) | (feature - jnp.roll(feature, 1) > tolerance)
        return pair.at[order].set(jnp.cumsum(breaks.at[0].set(False), dtype=jnp.int32)), None

    labels, _ = lax.scan(split, jnp.zeros_like(pair), features.reshape(pair.size, -1).T)
    valid = is_valid(mdp) & (tolerance >= 0)
    return jnp.where(valid, segments.renumber(labels), -1).reshape(mdp.rewards.shape)
