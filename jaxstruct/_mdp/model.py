"""The MDP pytree and its constructors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import rows
from jaxstruct._core.checks import (
    InputError,
    expect_shape,
    floats,
    indices,
    is_traced,
    numbers,
    table_size,
)
from jaxstruct._core.pytree import PyTree, static
from jaxstruct._mdp.tables import (
    checked_range,
    dense_table,
    refuse_pairs,
    sparsify,
    to_unit,
)

ROW_TOLERANCE = 1e-5


class MDP(PyTree):
    """A finite MDP with sparse rows. Build one with `from_arrays` or `from_successors`.

    Attributes:
        successors: [S, A, W] next states. W is the length of the longest list.
        probabilities: [S, A, W]; 0 marks padding.
        rewards: [S, A] mean rewards, in the user's units.
        start: The first state.
        reward_range: (low, high). Learners see rewards rescaled from it to [0, 1].
        bernoulli: Whether each reward is drawn as low or high, or equals its mean. Static.
    """

    successors: Array
    probabilities: Array
    rewards: Array
    start: Array
    reward_range: Array
    bernoulli: bool = static(False)

    @property
    def n_states(self) -> int:
        return self.successors.shape[-3]

    @property
    def n_actions(self) -> int:
        return self.successors.shape[-2]

    def dense(self) -> Array:
        """The [S, A, S] transition probabilities."""
        return rows.densify(self.successors, self.probabilities, self.n_states)

    @staticmethod
    def from_arrays(
        transitions: Any,
        rewards: Any,
        start: Any = 0,
        *,
        reward_range: Any = (0.0, 1.0),
        bernoulli: bool = False,
        width: int | None = None,
    ) -> "MDP":
        """Build an MDP from [S, A, S] probabilities and [S, A] mean rewards.

        Rows must sum to 1 within 1e-5, and are then normalised. `width` sets W; by default it is
        the least that holds every row, or S when `transitions` is traced.

        >>> MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]]).successors.shape
        (2, 1, 1)
        """
        table = dense_table("transitions", transitions)
        if is_traced(table):
            table = jnp.where((table >= 0).all(), table, jnp.nan)
        else:
            _check_rows(table)
        return _assemble(*sparsify(table, width), rewards, start, reward_range, bernoulli)

    @staticmethod
    def from_successors(
        successors: Any,
        probabilities: Any,
        rewards: Any,
        start: Any = 0,
        *,
        reward_range: Any = (0.0, 1.0),
        bernoulli: bool = False,
    ) -> "MDP":
        """Build an MDP from [S, A, W] successor lists, without ever forming [S, A, S].

        A successor listed twice gets the sum of its probabilities. Pad short lists with any
        state at probability 0.
        """
        successors = numbers("successors", successors)
        if successors.ndim != 3:
            raise InputError(f"successors must have shape [S, A, W], not {list(successors.shape)}")
        table_size(*successors.shape)
        probabilities = numbers("probabilities", probabilities)
        expect_shape("probabilities", probabilities, successors.shape, "[S, A, W]")
        if not is_traced(probabilities):
            _check_rows(probabilities)
        successors = indices("successors", successors, successors.shape[0])
        successors, probabilities = _merge_repeats(successors, floats(probabilities))
        return _assemble(successors, probabilities, rewards, start, reward_range, bernoulli)

    @staticmethod
    def stack(mdps: Sequence["MDP"]) -> "MDP":
        """Stack MDPs with the same S and A for `jax.vmap`, padding their rows to one width."""
        if len({(mdp.rewards.shape, mdp.bernoulli) for mdp in mdps}) != 1:
            raise InputError("stack needs one or more MDPs with the same S, A and kind of reward")
        width = max(mdp.successors.shape[-1] for mdp in mdps)

        def padded(mdp: MDP) -> MDP:
            extra = [(0, 0)] * mdp.rewards.ndim + [(0, width - mdp.successors.shape[-1])]
            return dataclasses.replace(
                mdp,
                successors=jnp.pad(mdp.successors, extra),
                probabilities=jnp.pad(mdp.probabilities, extra),
            )

        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(padded, mdps))


def _check_rows(table: np.ndarray) -> None:
    refuse_pairs(~np.isfinite(table), table, "a transition probability is {}")
    refuse_pairs(table < 0, table, "a transition probability is negative ({:.7g})")
    sums = table.sum(-1, dtype=np.float64)
    hint = ""
    if table.shape[0] == table.shape[2] and np.allclose(table.sum(0, dtype=np.float64), 1):
        hint = "; the first axis does, but the next state belongs on the last"
    refuse_pairs(
        abs(sums - 1) > ROW_TOLERANCE, sums, "the probabilities sum to {:.7g}, not 1" + hint
    )


def _check_rewards(rewards: np.ndarray, bounds: np.ndarray) -> None:
    refuse_pairs(~np.isfinite(rewards), rewards, "the reward is {}")
    with np.errstate(over="ignore"):
        rounded, (low, high) = (x.astype(jnp.result_type(float)) for x in (rewards, bounds))
    refuse_pairs(
        (rounded < low) | (rounded > high),
        rewards,
        f"the reward {{:.9g}} is outside [{low:.9g}, {high:.9g}]; state the reward range "
        "with reward_range=(low, high), or --reward-range on the command line",
    )


@jax.jit
def _merge_repeats(successors: Array, probabilities: Array) -> tuple[Array, Array]:
    probabilities = jnp.where(probabilities >= 0, probabilities, jnp.nan)
    successors, probabilities = lax.sort((successors, probabilities), num_keys=1)
    slot = jnp.arange(successors.shape[-1], dtype=jnp.int32)
    is_new = successors != jnp.roll(successors, 1, axis=-1)
    home = lax.cummax(jnp.where(is_new, slot, 0), axis=2)
    return successors, rows.densify(home, probabilities, slot.size)


def _assemble(
    successors: Any, probabilities: Any, rewards: Any, start: Any, reward_range: Any, bernoulli: Any
) -> MDP:
    rewards, bounds = numbers("rewards", rewards), checked_range(reward_range)
    expect_shape("rewards", rewards, successors.shape[:2], "[S, A]")
    if not is_traced(rewards, bounds):
        _check_rewards(rewards, bounds)
    start = numbers("start", start)
    if start.size != 1:
        raise InputError(f"start must be one state, not an array of shape {list(start.shape)}")
    return MDP(
        successors=jnp.asarray(successors, jnp.int32),
        probabilities=_normalised(floats(probabilities)),
        rewards=floats(rewards),
        start=indices("start", start.reshape(()), successors.shape[0]),
        reward_range=floats(bounds),
        bernoulli=bool(bernoulli),
    )


def _sums_to_one(sums: Array) -> Array:
    # Twice the tolerance, so that rounding cannot refuse a row that the constructor accepted.
    return abs(sums - 1) <= 2 * ROW_TOLERANCE


@jax.jit
def _normalised(probabilities: Array) -> Array:
    sums = rows.total(probabilities)[..., None]
    return probabilities / jnp.where(_sums_to_one(sums), sums, jnp.nan)


def one_mdp(mdp: Any) -> MDP:
    """Check an argument, and bring an MDP built under the other x64 setting to this one."""
    if not isinstance(mdp, MDP):
        raise InputError(
            f"mdp must be an MDP, not {type(mdp).__name__}; build one with MDP.from_arrays"
        )
    if mdp.successors.ndim != 3:
        raise InputError("mdp is a stack of MDPs; use jax.vmap")
    return dataclasses.replace(
        mdp,
        probabilities=floats(mdp.probabilities),
        rewards=floats(mdp.rewards),
        reward_range=floats(mdp.reward_range),
    )


def is_valid(mdp: MDP) -> Array:
    """The constructors' checks, for an MDP whose arrays were traced."""
    low, high = mdp.reward_range
    return (
        ((mdp.probabilities >= 0) & (mdp.successors >= 0) & (mdp.successors < mdp.n_states)).all()
        & _sums_to_one(rows.total(mdp.probabilities)).all()
        & ((mdp.rewards >= low) & (mdp.rewards <= high)).all()
        & (low < high)
        & jnp.isfinite(high - low)
        & (mdp.start >= 0)
        & (mdp.start < mdp.n_states)
    )


def unit_rewards(mdp: MDP) -> Array:
    return to_unit(mdp.rewards, mdp.reward_range)
