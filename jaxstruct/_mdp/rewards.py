"""Checks an MDP's rewards, and takes a common offset out of them before they are rounded."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import checks
from jaxstruct._core.checks import InputError, is_traced
from jaxstruct._core.offsets import Offset, find_offset, less
from jaxstruct._mdp.tables import refuse_pairs

FIELDS = ("rewards", "reward_range", "transition_rewards")  # of an MDP, in the rewards' units


class Centred(NamedTuple):
    """An MDP's `FIELDS` less an offset, if they lie so far from 0 that rounding would matter."""

    offset: Offset
    rewards: Array
    reward_range: Array
    transition_rewards: Array | None


def checked_range(reward_range: Any) -> Any:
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
    rewards: Any, paid: Any, reward_range: Any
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
        rewards, bounds = less(offset, rewards), less(offset, bounds)
    return (
        jnp.where(paid, jnp.clip(rewards, *bounds) if offset else rewards, bounds[0]),
        bounds,
        offset,
    )


def _refuse_outside(rewards: Any, bounds: Any, given: np.dtype, offset: Offset | None) -> None:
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


def to_unit(rewards: Array, reward_range: Array) -> Array:
    """Rescale mean rewards from their stated range to [0, 1]."""
    return jnp.clip((rewards - reward_range[0]) / (reward_range[1] - reward_range[0]), 0, 1)
