"""Checks an MDP's rewards, and takes a common offset out of them before they are rounded."""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import checks
from jaxstruct._core.checks import InputError, Numbers, is_traced
from jaxstruct._core.offsets import Offset, find_offset, less
from jaxstruct._mdp.tables import refuse_pairs

Rewards = TypeVar("Rewards", Array, np.ndarray)
FIELDS = ("rewards", "reward_range", "transition_rewards")  # of an MDP, in the rewards' units


class Centred(NamedTuple):
    """An MDP's `FIELDS` less an offset, if they lie so far from 0 that rounding would matter."""

    offset: Offset
    rewards: Array
    reward_range: Array
    transition_rewards: Array | None


def checked_range(reward_range: object) -> Numbers:
    bounds = checks.numbers("reward_range", reward_range)
    if bounds.size != 2:
        raise InputError(f"reward_range must be (low, high), not {bounds.size} numbers")
    bounds = bounds.reshape(2)
    if not is_traced(bounds):
        limits, (low, high) = np.finfo(jnp.result_type(float)), map(float, bounds)
        if not (float(limits.tiny) <= high - low and max(-low, high, high - low) <= limits.max):
            raise InputError(
                f"reward_range must be finite with low < high in {limits.dtype}, not "
                f"{bounds.tolist()}"
            )
    return bounds


def checked_rewards(
    rewards: Numbers, paid: Numbers, reward_range: object
) -> tuple[Array, Array, Offset | None]:
    """Check the rewards that can be `paid`. Return them and their range, less the offset."""
    bounds, offset = checked_range(reward_range), None
    if not is_traced(rewards, bounds):
        possible = np.isfinite(rewards) if is_traced(paid) else paid
        refuse_pairs(possible & ~np.isfinite(rewards), rewards, "the reward is {}")
        offset = find_offset(rewards[possible], default_scale=float(np.ptp(bounds)))
        offset = offset or find_offset(bounds)
        _refuse_outside(np.where(possible, rewards, bounds[0]), bounds, rewards.dtype, offset)
    with np.errstate(over="ignore"):
        rewards, bounds = checks.in_numpy_if_known((less(offset, rewards), less(offset, bounds)))
    xp = checks.array_module(rewards, paid)
    rewards = xp.where(paid, xp.clip(rewards, *bounds) if offset else rewards, bounds[0])
    return checks.floats(rewards), checks.floats(bounds), offset


def _refuse_outside(
    rewards: Numbers, bounds: Numbers, given: np.dtype, offset: Offset | None
) -> None:
    """Compare in the precision in use, or in that of the `given` rewards if it is lower."""
    origin = offset.exact() if offset and given != np.float32 else 0.0
    with np.errstate(over="ignore"):
        rounded, (low, high) = (
            (x.astype(float) - origin).astype(jnp.result_type(float)) for x in (rewards, bounds)
        )
    refuse_pairs(
        (rounded < low) | (rounded > high),
        rewards,
        f"the reward {{:.9g}} is outside [{bounds[0]:.9g}, {bounds[1]:.9g}]; state the reward "
        "range with reward_range=(low, high), or --reward-range on the command line",
    )


def within_own_range(means: Array, rewards: Array) -> Array:
    """Clip means that rounding took past the rewards they average, and keep their derivatives."""
    exact = lax.stop_gradient(jnp.clip(means, rewards.min(), rewards.max()))
    return exact + (means - lax.stop_gradient(means))


def zero_reward(reward_range: Numbers) -> Array:
    """Return where a reward of 0, or the nearest in the range, lies once that is rescaled."""
    xp, (low, high) = checks.array_module(reward_range), checks.in_numpy_if_known(reward_range)
    return checks.floats(xp.clip(-low / xp.where(low < high, high - low, 1), 0, 1) + 0.0)


def to_unit(rewards: Rewards, reward_range: Numbers) -> Rewards:
    """Rescale mean rewards from their stated range to [0, 1]."""
    return ((rewards - reward_range[0]) / (reward_range[1] - reward_range[0])).clip(0, 1)
