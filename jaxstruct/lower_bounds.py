"""The lower bounds in the slides of Li (2020), and the inequalities behind them.

They follow Lattimore and Szepesvári (2020) and Osband and Van Roy (2016). Numbers broadcast and may
be traced; a bad traced one gives NaN.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import rel_entr
from jax.typing import ArrayLike

from jaxstruct._bandits.arms import Bandit, mean_plays, one_bandit
from jaxstruct._core import checks, intervals, rows
from jaxstruct._mdp.model import MDP, one_mdp, unit_rewards

__all__ = [
    "bandit_average_regret",
    "bandit_gap_regret",
    "bandit_gap_samples",
    "bandit_minimax_regret",
    "bretagnolle_huber",
    "divergence",
    "episodic_gap_regret",
    "mdp_average_regret",
    "pinsker",
]

_HORIZON, _ARMS = checks.at_least(1, "horizon"), checks.at_least(2, "n_arms")
_DIVERGENCE = checks.at_least(0, "divergence")


def bandit_minimax_regret(horizon: ArrayLike, *, n_arms: ArrayLike) -> Array:
    """Theorem 1: √((k − 1) n) / 27, for n ≥ k − 1.

    Every policy has that much expected regret on `hard_first` or on its `adversary`.
    """
    return jnp.sqrt((_ARMS.or_nan(n_arms) - 1) * _HORIZON.or_nan(horizon)) / 27


def bandit_average_regret(horizon: ArrayLike, *, n_arms: ArrayLike) -> Array:
    """√(k n) / 8, for n ≥ k: the least expected regret on `hard_family`, averaged over `best`."""
    return jnp.sqrt(_ARMS.or_nan(n_arms) * _HORIZON.or_nan(horizon)) / 8


def mdp_average_regret(
    horizon: ArrayLike, *, n_actions: ArrayLike, delta0: ArrayLike = 0.25, delta1: ArrayLike = 0.25
) -> Array:
    """√(δ₁ θ A T) / (32 √2 δ₀): the least expected regret on `hard_mdp`, averaged over `best`.

    θ is δ₀ / (δ₀ + δ₁). With δ₀ = δ₁ = 1 / D it is √(D A T) / 64, where D is the one-way diameter.
    It rests on the slides' Lemma 4, which they call informal.
    """
    leave0, leave1 = (
        checks.positive(name).or_nan(x) for name, x in (("delta0", delta0), ("delta1", delta1))
    )
    size = checks.at_least(2, "n_actions").or_nan(n_actions) * _HORIZON.or_nan(horizon)
    return jnp.sqrt(leave1 * leave0 / (leave0 + leave1) * size / 2) / (32 * leave0)


def bandit_gap_regret(horizon: ArrayLike, bandit: Bandit) -> Array:
    """ln T × Σ Δ / KL(arm, best), over the worse arms (Lai and Robbins, 1985).

    It holds as T grows, for a policy whose regret is below every power of T on every instance.
    """
    bandit = one_bandit(bandit)
    costs = bandit.gaps / bandit.divergence(bandit.means, bandit.means.max())
    return jnp.log(_HORIZON.or_nan(horizon)) * jnp.where(bandit.gaps == 0, 0, costs).sum()


def bandit_gap_samples(bandit: Bandit, *, delta: ArrayLike) -> Array:
    """The expected samples that naming the best arm with probability 1 − δ takes; infinite if tied.

    It is ln(1 / 2.4δ) × Σ 1 / KL(arm, rival), where the best arm's rival is the second best, and
    every other arm's is the best (Kaufmann, Cappé and Garivier, 2016).
    """
    means = jnp.sort(one_bandit(bandit).means, descending=True)
    checks.whole_number("the number of arms", means.size, 2, 2**31)
    rivals = jnp.full_like(means, means[0]).at[0].set(means[1])
    confidence = jnp.maximum(-jnp.log(2.4 * checks.DELTA.or_nan(delta)), 0)
    return confidence * (1 / bandit.divergence(means, rivals)).sum()


def episodic_gap_regret(
    horizon: ArrayLike, *, gaps: ArrayLike, episode_length: ArrayLike, alpha: ArrayLike = 0.0
) -> Array:
    """(1 − α) ln T × Σ H² / gap, over the positive `gaps` (Simchowitz and Jamieson, 2019).

    It holds as T grows and up to a constant, for episodes of length H and regret below T^α.
    """
    gaps = checks.non_negative("gaps").or_nan(gaps)
    length = checks.at_least(1, "episode_length").or_nan(episode_length)
    rate = (1 - checks.in_unit_interval("alpha").or_nan(alpha)) * jnp.log(_HORIZON.or_nan(horizon))
    return rate * length**2 * jnp.where(gaps == 0, 0, 1 / gaps).sum()


def bretagnolle_huber(divergence: ArrayLike) -> Array:
    """Lemma 2: for every event A, P(A) + Q(not A) is at least exp(−KL(P, Q)) / 2."""
    return jnp.exp(-_DIVERGENCE.or_nan(divergence)) / 2


def pinsker(divergence: ArrayLike) -> Array:
    """For every event A, |P(A) − Q(A)| is at most √(KL(P, Q) / 2)."""
    return jnp.sqrt(_DIVERGENCE.or_nan(divergence) / 2)


def divergence(first: Any, second: Any, plays: Any) -> Array:
    """Lemma 3: the KL divergence between one learner's histories in two bandits, or two MDPs.

    It is the sum of each arm's or pair's divergence, times its expected plays in `first`.

    Args:
        plays: `run.pulls` or `run.counts.visits` from runs in `first`; runs are averaged.
    """
    each = _by_pair(first, second) if isinstance(first, MDP) else _by_arm(first, second)
    expected = mean_plays(plays, each.shape)
    return jnp.where(expected == 0, 0, expected * each).sum()


def _by_arm(first: Bandit, second: Bandit) -> Array:
    first, second = one_bandit(first), one_bandit(second)
    if first.means.shape != second.means.shape or (first.sigma is None) != (second.sigma is None):
        raise checks.InputError("the two bandits must have as many arms, of the same kind")
    if first.sigma is None or second.sigma is None:
        return first.divergence(first.means, second.means)
    ratio = jnp.where(first.sigma == second.sigma, 1, first.sigma / second.sigma)
    return second.divergence(first.means, second.means) + (ratio**2 - 1) / 2 - jnp.log(ratio)


def _by_pair(first: MDP, second: MDP) -> Array:
    first, second = one_mdp(first), one_mdp(second)
    if first.rewards.shape != second.rewards.shape or first.bernoulli != second.bernoulli:
        raise checks.InputError("the two MDPs must have the same S, A and kind of reward")
    chances = rows.lookup(second.successors, second.probabilities, first.successors)
    moves = jnp.maximum(rows.total(rel_entr(first.probabilities, chances)), 0)
    if first.bernoulli:
        alike = (first.reward_range == second.reward_range).all()
        coins = intervals.bernoulli_kl(unit_rewards(first), unit_rewards(second))
        return jnp.where(alike, moves + coins, jnp.inf)

    def paid(mdp: MDP) -> Array:
        own = mdp.rewards[..., None] if mdp.transition_rewards is None else mdp.transition_rewards
        return jnp.where(mdp.probabilities > 0, own, 0)

    differs = paid(first) != rows.lookup(second.successors, paid(second), first.successors)
    return jnp.where((differs & (first.probabilities > 0)).any(-1), jnp.inf, moves)
