"""The worth of a given policy in a known MDP."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import checks, rows
from jaxstruct._core.checks import InputError, Numbers
from jaxstruct._core.offsets import between
from jaxstruct._mdp.episodes import start_distribution, with_its_endings
from jaxstruct._mdp.model import MDP, ROW_TOLERANCE, centred, checked_mdp, offset_of, shifted
from jaxstruct._mdp.solvers.average import solve
from jaxstruct._mdp.solvers.discounted import DISCOUNT, solve_discounted
from jaxstruct._mdp.tables import refuse_pairs


def evaluate(mdp: MDP, policy: ArrayLike, discount: ArrayLike = 1.0) -> Array:
    """Find what a given policy earns in an MDP.

    The chain that the policy makes is solved as in `solve` and `solve_discounted`, so it may be
    periodic or multichain.

    Args:
        mdp: Any MDP.
        policy: [S] integer actions, or [S, A] float probabilities, such as `run.policy`. In an
            episodic MDP it may have a leading axis of stages.
        discount: From 0 to 1. Unless the MDP is episodic, a traced one always gives values.

    Returns:
        The gain from the start state, or [S] values at a discount below 1. In an episodic MDP, it
        is the expected return of an episode. A bad traced policy gives NaN.

    Examples:
        >>> from jaxstruct import envs
        >>> round(float(evaluate(envs.river_swim(6), [0] * 6)), 6)
        0.005
    """
    mdp, factor = checked_mdp(mdp), DISCOUNT.scalar(discount)
    shares = _shares(mdp, policy)
    if mdp.episode_length is not None:
        return _episode_return(mdp, shares, DISCOUNT.or_nan(factor))
    if not checks.is_traced(discount) and np.asarray(discount) == 1:
        return solve(_chain(mdp, shares)).gain
    task = with_its_endings(mdp)
    shares = jnp.pad(shares, [(0, task.n_states - mdp.n_states), (0, 0)], "edge")
    return solve_discounted(_chain(task, shares), discount).values[: mdp.n_states]


def _shares(mdp: MDP, policy: ArrayLike) -> Array:
    """Check a policy. Return [S, A] probabilities, or [stage, S, A]."""
    given = checks.numbers("policy", policy)
    is_random = jnp.issubdtype(given.dtype, jnp.floating) and given.ndim > 1
    shape, axes = (mdp.rewards.shape, "S, A") if is_random else ((mdp.n_states,), "S")
    if mdp.episode_length is not None and given.ndim > len(shape):
        shape, axes = (mdp.episode_length, *shape), f"stage, {axes}"
    hint = " of actions, or floats for each action"
    checks.expect_shape("policy", given, shape, f"[{axes}]" + ("" if is_random else hint))
    if not is_random:
        checks.indices("policy", given, mdp.n_actions)
        given = given[..., None] == np.arange(mdp.n_actions)
    shares, available = 1.0 * given, checks.in_numpy_if_known(mdp.rewards) != -np.inf
    sums = shares.sum(-1, keepdims=True)
    is_bad = ~((shares >= 0) & (abs(sums - 1) <= 10 * ROW_TOLERANCE))
    is_forbidden = (shares > 0) & ~available
    if not checks.is_traced(is_forbidden):
        _refuse(is_bad, is_forbidden, mdp.rewards.shape)
    return checks.floats(jnp.where((is_bad | is_forbidden).any(), jnp.nan, shares / sums))


def _refuse(is_bad: Numbers, is_forbidden: Numbers, shape: tuple[int, ...]) -> None:
    if is_bad.any():
        state = checks.first(is_bad)[-2]
        raise InputError(f"the policy's probabilities in state {state} are not a distribution")
    is_taken = np.asarray(is_forbidden.reshape(-1, *shape).any(0))
    refuse_pairs(is_taken, is_taken, "the policy takes it, but it is not available")


def _mean_rewards(mdp: MDP, shares: Array) -> Array:
    return rows.total(shares * jnp.where(mdp.available, mdp.rewards, 0))


def _chain(mdp: MDP, shares: Array) -> MDP:
    """Return the MDP whose one action is to follow the policy."""
    own, shape = centred(mdp), (mdp.n_states, 1, -1)
    rewards = _mean_rewards(own, shares)[:, None]
    within_range = lax.stop_gradient(rewards.clip(*own.reward_range))  # despite rounding
    chain = dataclasses.replace(
        own,
        successors=own.successors.reshape(shape),
        probabilities=(shares[..., None] * own.probabilities).reshape(shape),
        rewards=within_range + (rewards - lax.stop_gradient(rewards)),
        transition_rewards=None,
        with_endings=None,
    )
    return shifted(chain, offset_of(mdp))


def _episode_return(mdp: MDP, shares: Array, discount: Array) -> Array:
    own, length = centred(mdp), mdp.episode_length or 0

    def earlier(values: Array, stage: Array) -> tuple[Array, None]:
        ahead = rows.total(stage * rows.total(own.probabilities * values[own.successors]))
        return _mean_rewards(own, stage) + discount * ahead, None

    stages = jnp.broadcast_to(shares, (length, *own.rewards.shape))
    values = lax.scan(earlier, jnp.zeros(own.n_states), stages, reverse=True)[0]
    offset = between(None, offset_of(mdp)) * (discount ** jnp.arange(length)).sum()
    return (start_distribution(mdp) * values).sum() + offset
