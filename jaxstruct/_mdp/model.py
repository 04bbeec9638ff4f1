"""The MDP pytree and its constructors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import checks, rows, static
from jaxstruct._core.checks import InputError, expect_shape, floats, indices, is_traced, numbers
from jaxstruct._mdp import limits, tables
from jaxstruct._mdp.tables import SparseRows, refuse_pairs

ROW_TOLERANCE = 1e-5


class MDP(SparseRows):
    """A finite MDP with sparse rows. Build one with `from_arrays` or `from_successors`.

    Attributes:
        successors: [S, A, W] next states. W is the length of the longest list.
        probabilities: [S, A, W]; 0 marks padding.
        rewards: [S, A] mean rewards, in the user's units.
        start: The first state.
        reward_range: (low, high). Learners see rewards rescaled from it to [0, 1].
        bernoulli: Whether each reward is drawn as low or high, or equals its mean. Static.
        transition_rewards: [S, A, W] what each outcome pays, if that depends on the next state.
    """

    probabilities: Array
    rewards: Array
    start: Array
    reward_range: Array
    bernoulli: bool = static(False)
    transition_rewards: Array | None = None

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
        layout: str = "SAS",
    ) -> "MDP":
        """Build an MDP from [S, A, S] probabilities and rewards by pair, [S, A], or by transition.

        Rows must sum to 1 within 1e-5, and are then normalised. `width` sets W; by default it is
        the least that holds every row, or S when `transitions` is traced. `layout="ASS"` reads
        pymdptoolbox's arrays: [A, S, S] probabilities, and [S], [S, A] or [A, S, S] rewards.

        >>> MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]]).successors.shape
        (2, 1, 1)
        """
        transitions, rewards = tables.state_first(transitions, numbers("rewards", rewards), layout)
        table = tables.dense_table("transitions", transitions)
        if is_traced(table):
            table = jnp.where((table >= 0).all(), table, jnp.nan)
        else:
            _check_rows(table)
        successors, probabilities = tables.sparsify(table, width)
        if rewards.ndim == 3:
            expect_shape("rewards", rewards, table.shape, "[S, A, S]")
            xp: Any = jnp if is_traced(rewards, successors) else np
            rewards = xp.take_along_axis(rewards, successors, axis=-1)
        rewards, bounds = _checked_rewards(rewards, probabilities, reward_range)
        return _assemble(successors, probabilities, rewards, start, bounds, bernoulli)

    @staticmethod
    def from_sparse(
        transitions: Any,
        rewards: Any,
        start: Any = 0,
        *,
        reward_range: Any = (0.0, 1.0),
        bernoulli: bool = False,
    ) -> "MDP":
        """Build an MDP from SciPy sparse matrices, without ever forming [S, A, S].

        `transitions` is a list of one [S, S] matrix per action, or one [S·A, S] matrix whose row
        s·A + a is the pair (s, a). `rewards` is an [S, A] array, or by transition in the same form.
        """
        lists = tables.successor_lists(transitions, rewards)
        return MDP.from_successors(*lists, start, reward_range=reward_range, bernoulli=bernoulli)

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

        `rewards` is [S, A], or [S, A, W] by outcome. A successor listed twice gets the sum of its
        probabilities and the mean of its rewards. Pad short lists with any state at probability 0.
        """
        successors = numbers("successors", successors)
        expect_shape("successors", successors, (None, None, None), "[S, A, W]")
        limits.check_table(*successors.shape)
        probabilities = numbers("probabilities", probabilities)
        expect_shape("probabilities", probabilities, successors.shape, "[S, A, W]")
        if not is_traced(probabilities):
            _check_rows(probabilities)
        successors = indices("successors", successors, successors.shape[0])
        rewards, bounds = _checked_rewards(numbers("rewards", rewards), probabilities, reward_range)
        successors, probabilities, rewards = _merge_repeats(
            successors, floats(probabilities), rewards
        )
        return _assemble(successors, probabilities, rewards, start, bounds, bernoulli)

    @staticmethod
    def stack(mdps: Sequence["MDP"]) -> "MDP":
        """Stack MDPs with the same S and A for `jax.vmap`, padding their rows to one width."""
        if len({(mdp.rewards.shape, jax.tree.structure(mdp)) for mdp in mdps}) != 1:
            raise InputError("stack needs one or more MDPs with the same S, A and kind of reward")
        width, names = max(x.successors.shape[-1] for x in mdps), ("successors", "probabilities")

        def padded(mdp: MDP) -> MDP:
            extra = [(0, 0)] * mdp.rewards.ndim + [(0, width - mdp.successors.shape[-1])]
            lists: Any = {x: jnp.pad(getattr(mdp, x), extra) for x in names}
            paid = jax.tree.map(lambda x: jnp.pad(x, extra, mode="edge"), mdp.transition_rewards)
            return dataclasses.replace(mdp, transition_rewards=paid, **lists)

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


def _checked_rewards(rewards: Any, probabilities: Any, reward_range: Any) -> tuple[Array, Array]:
    """Check [S, A] or [S, A, W] rewards, and return them and their range as floats."""
    bounds = tables.checked_range(reward_range)
    if rewards.ndim == 3:
        expect_shape("rewards", rewards, probabilities.shape, "[S, A, W]")
        xp: Any = jnp if is_traced(rewards, probabilities, bounds) else np
        rewards = xp.where(probabilities == 0, bounds[0], rewards)
    else:
        expect_shape("rewards", rewards, probabilities.shape[:2], "[S, A]")
    if not is_traced(rewards, bounds):
        _check_rewards(rewards, bounds)
    return floats(rewards), floats(bounds)


@jax.jit
def _merge_repeats(
    successors: Array, probabilities: Array, rewards: Array
) -> tuple[Array, Array, Array]:
    probabilities = jnp.where(probabilities >= 0, probabilities, jnp.nan)
    by_outcome = [rewards] if rewards.ndim == 3 else []
    successors, probabilities, *paid = lax.sort(
        (successors, probabilities, *by_outcome), num_keys=1
    )
    slot = jnp.arange(successors.shape[-1], dtype=jnp.int32)
    is_new = successors != jnp.roll(successors, 1, axis=-1)
    home = lax.cummax(jnp.where(is_new, slot, 0), axis=2)
    merged = rows.densify(home, probabilities, slot.size)
    if paid:  # as a correction to the first outcome's reward, so that equal rewards stay exact
        excess = probabilities * (paid[0] - jnp.take_along_axis(paid[0], home, axis=-1))
        shift = rows.densify(home, excess, slot.size) / jnp.where(merged > 0, merged, 1)
        rewards = _within_own_range(paid[0] + shift, paid[0])
    return successors, merged, rewards


def _within_own_range(means: Array, rewards: Array) -> Array:
    """Clip means that rounding took past the rewards they average, and keep their derivatives."""
    exact = lax.stop_gradient(jnp.clip(means, rewards.min(), rewards.max()))
    return exact + (means - lax.stop_gradient(means))


def _assemble(
    successors: Any, probabilities: Any, rewards: Array, start: Any, bounds: Array, bernoulli: Any
) -> MDP:
    start = numbers("start", start)
    if start.size != 1:
        raise InputError(f"start must be one state, not an array of shape {list(start.shape)}")
    probabilities, by_outcome = _normalised(floats(probabilities)), rewards.ndim == 3
    if by_outcome and bernoulli:
        raise InputError("bernoulli=True needs [S, A] mean rewards, not rewards by transition")
    return MDP(
        successors=jnp.asarray(successors, jnp.int32),
        probabilities=probabilities,
        rewards=_mean_rewards(probabilities, rewards) if by_outcome else rewards,
        start=indices("start", start.reshape(()), successors.shape[0]),
        reward_range=bounds,
        bernoulli=bool(bernoulli),
        transition_rewards=rewards if by_outcome else None,
    )


@jax.jit
def _mean_rewards(probabilities: Array, rewards: Array) -> Array:
    return _within_own_range(rows.total(probabilities * rewards), rewards)


def _sums_to_one(sums: Array) -> Array:
    # Twice the tolerance, so that rounding cannot refuse a row that the constructor accepted.
    return abs(sums - 1) <= 2 * ROW_TOLERANCE


@jax.jit
def _normalised(probabilities: Array) -> Array:
    sums = rows.total(probabilities)[..., None]
    return probabilities / jnp.where(_sums_to_one(sums), sums, jnp.nan)


def checked_mdp(mdp: Any) -> MDP:
    """Check that an argument is one MDP, and convert it to the precision in use."""
    checks.expect_type("mdp", mdp, MDP, "an MDP, as from MDP.from_arrays")
    if mdp.successors.ndim != 3:
        raise InputError("mdp is a stack of MDPs; use jax.vmap")
    names = ("probabilities", "rewards", "reward_range", "transition_rewards")
    return dataclasses.replace(mdp, **{x: jax.tree.map(floats, getattr(mdp, x)) for x in names})


def is_valid(mdp: MDP) -> Array:
    """Repeat the constructors' checks on an MDP whose arrays were traced."""
    low, high = mdp.reward_range
    paid = mdp.rewards if mdp.transition_rewards is None else mdp.transition_rewards
    return (
        ((mdp.probabilities >= 0) & (mdp.successors >= 0) & (mdp.successors < mdp.n_states)).all()
        & _sums_to_one(rows.total(mdp.probabilities)).all()
        & ((paid >= low) & (paid <= high)).all()
        & (low < high)
        & jnp.isfinite(high - low)
        & (mdp.start >= 0)
        & (mdp.start < mdp.n_states)
    )


def unit_rewards(mdp: MDP) -> Array:
    return tables.to_unit(mdp.rewards, mdp.reward_range)
