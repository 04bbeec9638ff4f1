"""Upper bounds from Asadi (2022), and lower bounds from the slides of Li (2020), for bandits."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._bandits.arms import Bandit, checked_bandit
from jaxstruct._core import checks

_HORIZON, _ARMS = checks.at_least(1, "horizon"), checks.at_least(2, "n_arms")


def ucb_regret_bound(horizon: ArrayLike, *, gaps: ArrayLike, sigma: ArrayLike = 1.0) -> Array:
    """Section 2.2.1: at δ = 1 / T², UCB's expected regret is at most 8 σ √(T k ln T) + 3 Σ Δ.

    `gaps` holds every arm's Δ on its last axis, the best arm's 0 included.
    """
    horizon = _HORIZON.or_nan(horizon)
    gaps = jnp.atleast_1d(checks.non_negative("gaps").or_nan(gaps))
    root = jnp.sqrt(horizon * gaps.shape[-1] * jnp.log(horizon))
    return 8 * checks.SIGMA.or_nan(sigma) * root + 3 * gaps.sum(-1)


def simple_regret_bound(horizon: ArrayLike, *, n_arms: ArrayLike, sigma: ArrayLike = 1.0) -> Array:
    """Section 2.2.2: uniform exploration's simple regret is at most σ √(2 ln k / ⌊T / k⌋).

    The thesis leaves the constant open. This one is the expected maximum of k sub-Gaussian errors.
    """
    arms = checks.at_least(1, "n_arms").or_nan(n_arms)
    each = jnp.floor(_HORIZON.or_nan(horizon) / arms)
    return checks.SIGMA.or_nan(sigma) * jnp.sqrt(2 * jnp.log(arms) / each)


def bandit_minimax_regret(horizon: ArrayLike, *, n_arms: ArrayLike) -> Array:
    """Theorem 1: √((k − 1) n) / 27, for n ≥ k − 1.

    Every policy has that much expected regret on `hard_first` or on its `adversary`.
    """
    return jnp.sqrt((_ARMS.or_nan(n_arms) - 1) * _HORIZON.or_nan(horizon)) / 27


def bandit_average_regret(horizon: ArrayLike, *, n_arms: ArrayLike) -> Array:
    """√(k n) / 8, for n ≥ k: the least expected regret on `hard_family`, averaged over `best`."""
    return jnp.sqrt(_ARMS.or_nan(n_arms) * _HORIZON.or_nan(horizon)) / 8


def bandit_gap_regret(horizon: ArrayLike, bandit: Bandit) -> Array:
    """ln T × Σ Δ / KL(arm, best), over the worse arms (Lai and Robbins, 1985).

    It holds as T grows, for a policy whose regret is below every power of T on every instance.
    """
    bandit = checked_bandit(bandit)
    costs = bandit.gaps / bandit.divergence(bandit.levels, bandit.levels.max())
    return jnp.log(_HORIZON.or_nan(horizon)) * jnp.where(bandit.gaps == 0, 0, costs).sum()


def bandit_gap_samples(bandit: Bandit, *, delta: ArrayLike) -> Array:
    """The expected samples that naming the best arm with probability 1 − δ takes; infinite if tied.

    It is ln(1 / 2.4δ) × Σ 1 / KL(arm, rival), where the best arm's rival is the second best, and
    every other arm's is the best (Kaufmann, Cappé and Garivier, 2016).
    """
    means = jnp.sort(checked_bandit(bandit).levels, descending=True)
    checks.whole_number("the number of arms", means.size, 2, 2**31)
    rivals = jnp.full_like(means, means[0]).at[0].set(means[1])
    confidence = jnp.maximum(-jnp.log(2.4 * checks.DELTA.or_nan(delta)), 0)
    return confidence * (1 / bandit.divergence(means, rivals)).sum()
