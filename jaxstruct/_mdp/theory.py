"""The bounds of Asadi (2022), as printed. Those for MDPs assume rewards in [0, 1].

Arguments broadcast and may be traced; a bad traced one gives NaN.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import checks, rows
from jaxstruct._mdp import limits, radii
from jaxstruct._mdp.model import MDP, checked_mdp, unit_rewards
from jaxstruct._mdp.structure.profiles import exact_classes, sorted_weights
from jaxstruct._stats import laplace

_HORIZON, _DIAMETER = checks.at_least(1, "horizon"), checks.at_least(0, "diameter")
_STATES, _CLASSES = checks.at_least(1, "n_states"), checks.at_least(1, "n_classes")


def ucrl2_regret_bound(
    horizon: ArrayLike,
    *,
    n_states: ArrayLike,
    n_actions: ArrayLike,
    diameter: ArrayLike,
    delta: ArrayLike,
) -> Array:
    """Theorem 7: with probability 1 − δ, UCRL2's regret is at most 34 D S √(A T ln(T / δ))."""
    horizon = _HORIZON.or_nan(horizon)
    logarithm = jnp.log(horizon) - jnp.log(checks.DELTA.or_nan(delta))
    size = _DIAMETER.or_nan(diameter) * _STATES.or_nan(n_states)
    actions = checks.at_least(1, "n_actions").or_nan(n_actions)
    return 34 * size * jnp.sqrt(actions * horizon * logarithm)


def c_ucrl_regret_bound(
    horizon: ArrayLike,
    *,
    n_states: ArrayLike,
    n_classes: ArrayLike,
    diameter: ArrayLike,
    delta: ArrayLike,
) -> Array:
    """Theorem 9: a bound on the regret of `c_ucrl_known(delta / 4)`, with probability 1 − δ.

        20 D √(C T (S + ln(4 C √(T + 1) / δ))) + D C log₂(8 T / C).

    The constant is the printed one. The proof uses Lemma 9, which is false as printed: its factor
    ½ should be 2, unless b is the width of the range.
    """
    horizon, classes = _HORIZON.or_nan(horizon), _CLASSES.or_nan(n_classes)
    logarithm = jnp.log(4 * classes * jnp.sqrt(horizon + 1)) - jnp.log(checks.DELTA.or_nan(delta))
    root = jnp.sqrt(classes * horizon * (_STATES.or_nan(n_states) + logarithm))
    episodes = episode_bound(horizon, n_classes=classes)
    return _DIAMETER.or_nan(diameter) * (20 * root + episodes)


def episode_bound(horizon: ArrayLike, *, n_classes: ArrayLike) -> Array:
    """Lemma 8: doubling over C classes makes at most C log₂(8 T / C) episodes; T when T < C.

    >>> float(episode_bound(64, n_classes=4))
    28.0
    """
    horizon, classes = _HORIZON.or_nan(horizon), _CLASSES.or_nan(n_classes)
    return jnp.where(horizon < classes, horizon, classes * jnp.log2(8 * horizon / classes))


def samples_to_separate(
    profile_gap: ArrayLike,
    reward_gap: ArrayLike = 0.0,
    *,
    n_states: int,
    n_actions: int,
    delta: ArrayLike,
) -> Array:
    """The least count per pair at which Theorem 8 tells two classes apart; infinite if none.

    That is the least n with 4 β below `profile_gap` or 4 β′ below `reward_gap`, both at δ / SA.
    The theorem as printed looks at the profile gap alone.
    """
    n_states = checks.whole_number("n_states", n_states, 1, 2**53)
    pairs = n_states * checks.whole_number("n_actions", n_actions, 1, limits.ENTRIES)
    profile_gap = checks.at_least(0, "profile_gap").or_nan(profile_gap)
    reward_gap = checks.at_least(0, "reward_gap").or_nan(reward_gap)
    delta = checks.DELTA.or_nan(delta)

    def enough(n: Array) -> Array:
        by_profile = 4 * radii.transition(n, n_states, delta, pairs) < profile_gap
        return by_profile | (4 * radii.reward(n, delta, pairs) < reward_gap)

    invalid = jnp.isnan(profile_gap + reward_gap + delta)
    return jnp.where(invalid, jnp.nan, laplace.least_samples(enough, invalid.shape))


def sample_size(mdp: MDP, *, delta: ArrayLike) -> Array:
    """Theorem 8: the count per pair from which ApproxEquivalence finds `mdp`'s exact classes.

    It is the largest `samples_to_separate` over every two classes, and holds for the options
    `weighted=True, delta_split=1, alpha=inf`.
    """
    mdp = checked_mdp(mdp)
    labels = exact_classes(mdp).ravel()
    slots = labels.size if checks.is_traced(labels) else max(1, int(labels.max()) + 1)
    checks.within_limit("the number of classes to compare", slots, limits.GAP_CLASSES)
    member = (
        jnp.full(slots, labels.argmax())
        .at[labels]
        .set(jnp.arange(labels.size), mode="drop", wrap_negative_indices=False)
    )
    profiles = sorted_weights(mdp.probabilities).reshape(labels.size, -1)[member]
    rewards, labels = unit_rewards(mdp).ravel()[member], labels[member]
    delta = checks.DELTA.scalar(delta)

    def to_separate(profile_gap: ArrayLike, reward_gap: ArrayLike) -> Array:
        sizes = {"n_states": mdp.n_states, "n_actions": mdp.n_actions}
        return samples_to_separate(profile_gap, reward_gap, delta=delta, **sizes)

    def hardest_for(own: tuple[Array, Array, Array]) -> Array:
        """Any one class is separated once n has passed the worst of its rivals."""
        profile, reward, label = own
        needed = to_separate(rows.total(abs(profiles - profile)), abs(rewards - reward))
        return jnp.where(labels == label, 1, needed).max()

    needed = lax.map(hardest_for, (profiles, rewards, labels)).max()
    return jnp.where((labels >= 0).all() & checks.DELTA.holds(delta), needed, jnp.nan)


def sufficient_alpha(time: ArrayLike, samples: ArrayLike) -> Array:
    """Proposition 1: after `time` steps, α = t / max(1, n) is as good as α = ∞ in Theorem 8.

    `samples` is that theorem's sample size n. The result is never below 1.
    """
    least = jnp.maximum(1, checks.at_least(0, "samples").or_nan(samples))
    return jnp.maximum(1, checks.at_least(1, "time").or_nan(time) / least)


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


def episodic_gap_regret(
    horizon: ArrayLike, *, gaps: ArrayLike, episode_length: ArrayLike, alpha: ArrayLike = 0.0
) -> Array:
    """(1 − α) ln T × Σ H² / gap, over the positive `gaps` (Simchowitz and Jamieson, 2019).

    It holds as T grows and up to a constant, for episodes of length H and regret below T^α.
    """
    gaps = checks.non_negative("gaps").or_nan(gaps)
    length = checks.at_least(1, "episode_length").or_nan(episode_length)
    rate = (1 - checks.in_unit_interval("alpha").or_nan(alpha)) * jnp.log(_HORIZON.or_nan(horizon))
    return rate * length**2 * (1 / jnp.where(gaps == 0, jnp.inf, gaps)).sum()
