"""Checks and conversions shared by the [S, A, W] tables of MDPs and of counts."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import limits
from jaxstruct._core.checks import (
    InputError,
    expect_shape,
    first,
    is_traced,
    numbers,
    table_size,
    whole_number,
    within_limit,
)

LAYOUTS = ("SAS", "ASS")


def state_first(transitions: Any, rewards: Any, layout: str) -> tuple[Any, Any]:
    """Bring arrays in either layout to [S, A, S], and rewards by state to [S, A]."""
    if str(layout).upper() not in LAYOUTS:
        raise InputError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    if layout.upper() == "SAS":
        return transitions, rewards
    table = numbers("transitions", transitions)
    if table.ndim != 3 or table.shape[1] != table.shape[2]:
        raise InputError(f"transitions must have shape [A, S, S], not {list(table.shape)}")
    if rewards.ndim == 3:
        expect_shape("rewards", rewards, table.shape, "[A, S, S]")
        rewards = rewards.swapaxes(0, 1)
    elif rewards.ndim == 1:
        rewards = rewards[:, None].repeat(len(table), 1)
    return table.swapaxes(0, 1), rewards


def dense_table(name: str, value: Any) -> Any:
    """Return an [S, A, S] array, or refuse another layout."""
    table = numbers(name, value)
    shape = table.shape
    if len(shape) != 3 or shape[0] != shape[2]:
        swapped = len(shape) == 3 and shape[1] == shape[2]
        hint = f"; this looks like [A, S, S], so pass {name}.transpose(1, 0, 2)" if swapped else ""
        hint += ', or for an MDP layout="ASS" (--layout ASS)' * swapped
        raise InputError(f"{name} must have shape [S, A, S], not {list(shape)}{hint}")
    table_size(shape[0], shape[1], 1)
    within_limit(f"the number of entries in {name}", table.size, limits.DENSE_ENTRIES)
    return table


def refuse_pairs(bad: np.ndarray, values: np.ndarray, message: str) -> None:
    """Name the first offending pair; `message` has a place for its value."""
    if bad.any():
        index = first(bad)
        raise InputError(f"state {index[0]}, action {index[1]}: {message.format(values[index])}")


def sparsify(table: Any, width: int | None) -> tuple[Any, Any]:
    """Return the columns and values of each row's `width` largest entries.

    The default width is the least that loses nothing, which for a traced table is S.
    """
    states, actions, _ = table.shape
    needed = states if is_traced(table) else max(1, int(np.count_nonzero(table, axis=-1).max()))
    width = needed if width is None else whole_number("width", width, 1, states)
    table_size(states, actions, width)
    if is_traced(table):
        values, columns = lax.top_k(table, width)
        return columns, values
    if width < needed:
        raise InputError(f"width is {width}, but one pair has {needed} successors")
    support = np.argsort(table == 0, axis=-1, kind="stable")[..., :width]
    return support, np.take_along_axis(table, support, axis=-1)


def checked_range(reward_range: Any) -> Any:
    bounds = numbers("reward_range", reward_range)
    if bounds.size != 2:
        raise InputError(f"reward_range must be (low, high), not {bounds.size} numbers")
    bounds = bounds.reshape(2)
    if not is_traced(bounds):
        with np.errstate(over="ignore", invalid="ignore"):
            low, high = bounds.astype(jnp.result_type(float))
            usable = 0 < high - low < np.inf
        if not usable:
            raise InputError(
                f"reward_range must be finite with low < high in {low.dtype}, not {bounds.tolist()}"
            )
    return bounds


def to_unit(rewards: Array, reward_range: Array) -> Array:
    """Rescale mean rewards from their stated range to [0, 1]."""
    return jnp.clip((rewards - reward_range[0]) / (reward_range[1] - reward_range[0]), 0, 1)
