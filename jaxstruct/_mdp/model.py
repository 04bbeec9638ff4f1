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
from jaxstruct._core.offsets import Offset, restored
from jaxstruct._mdp import limits, tables
from jaxstruct._mdp.availability import available_pairs, replace_rows
from jaxstruct._mdp.rewards import FIELDS, Centred, checked_rewards, to_unit, within_own_range
from jaxstruct._mdp.tables import SparseRows, refuse_pairs

ROW_TOLERANCE = 1e-5


class MDP(SparseRows):
    """A finite MDP with sparse rows. Build one with `from_arrays` or `from_successors`.

    Attributes:
        successors: [S, A, W] next states. W is the length of the longest list.
        probabilities: [S, A, W]; 0 marks padding.
        rewards: [S, A] mean rewards, in the user's units; −∞ for an unavailable action.
        start: The first state.
        reward_range: (low, high). Learners see rewards rescaled from it to [0, 1].
        bernoulli: Whether each reward is drawn as low or high, or equals its mean. Static.
        transition_rewards: [S, A, W] what each outcome pays, if that depends on the next state.
        episode_length: The steps after which a run restarts, as set by `episodic`, or None. Static.
        initial: [S] the distribution that such a restart draws from, or None for `start`.
        attempt_length: If each try for the largest reward takes this many steps, as in DeepSea,
            runs report their `time_to_solve`. Static.
        with_endings: Private. A Gymnasium task with its real endings, which `episodic` uses.
        centred: Private. It keeps the digits of rewards that lie far from 0.
    """

    probabilities: Array
    rewards: Array
    start: Array
    reward_range: Array
    bernoulli: bool = static(False)
    transition_rewards: Array | None = None
    episode_length: int | None = static(None)
    initial: Array | None = None
    attempt_length: int | None = static(None)
    with_endings: "MDP | None" = None
    centred: Centred | None = None

    @property
    def available(self) -> Array:
        """[S, A] whether each action can be taken. The row of one that cannot stays in place."""
        return self.rewards != -jnp.inf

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
        available: Any = None,
        width: int | None = None,
        layout: str = "SAS",
    ) -> "MDP":
        """Build an MDP from [S, A, S] probabilities and rewards by pair, [S, A], or by transition.

        Rows must sum to 1 within 1e-5, and are then normalised. `width` sets W; by default it is
        the least that holds every row, or S when `transitions` is traced. `layout="ASS"` reads
        pymdptoolbox's arrays: [A, S, S] probabilities, and [S], [S, A] or [A, S, S] rewards.

        `available` is an [S, A] mask of the actions that can be taken, in either layout. A reward
        of −∞ rules an action out too. The row of such an action may hold anything.

        >>> MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [1]]).successors.shape
        (2, 1, 1)
        """
        transitions, rewards = tables.state_first(transitions, numbers("rewards", rewards), layout)
        table = tables.dense_table("transitions", transitions)
        shape, axes = (
            (table.shape, "[S, A, S]") if rewards.ndim == 3 else (table.shape[:2], "[S, A]")
        )
        expect_shape("rewards", rewards, shape, axes)
        available = available_pairs(available, table, rewards)
        _check_rows(table, available)
        if is_traced(table):
            table = jnp.where((table >= 0).all(-1, keepdims=True), table, jnp.nan)
        elif not is_traced(available):  # what they hold must not set the width
            table = replace_rows(available, table, 0)
        successors, probabilities = tables.sparsify(table, width)
        if rewards.ndim == 3:
            xp: Any = jnp if is_traced(rewards, successors) else np
            rewards = xp.take_along_axis(rewards, successors, axis=-1)
        successors, probabilities = _stay_unless(available, successors, probabilities)
        rewards, *scale = checked_rewards(
            rewards, _paid(rewards, probabilities, available), reward_range
        )
        return _assemble(successors, probabilities, rewards, available, start, bernoulli, *scale)

    @staticmethod
    def from_sparse(
        transitions: Any,
        rewards: Any,
        start: Any = 0,
        *,
        reward_range: Any = (0.0, 1.0),
        bernoulli: bool = False,
        available: Any = None,
    ) -> "MDP":
        """Build an MDP from SciPy sparse matrices, without ever forming [S, A, S].

        `transitions` is a list of one [S, S] matrix per action, or one [S·A, S] matrix whose row
        s·A + a is the pair (s, a). `rewards` is an [S, A] array, or by transition in the same form.
        """
        lists = tables.successor_lists(transitions, rewards)
        options = {"reward_range": reward_range, "bernoulli": bernoulli, "available": available}
        return MDP.from_successors(*lists, start, **options)

    @staticmethod
    def from_successors(
        successors: Any,
        probabilities: Any,
        rewards: Any,
        start: Any = 0,
        *,
        reward_range: Any = (0.0, 1.0),
        bernoulli: bool = False,
        available: Any = None,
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
        rewards = numbers("rewards", rewards)
        shape = successors.shape[: 3 if rewards.ndim == 3 else 2]
        expect_shape("rewards", rewards, shape, "[S, A, W]" if rewards.ndim == 3 else "[S, A]")
        available = available_pairs(available, probabilities, rewards)
        _check_rows(probabilities, available)
        successors, probabilities = _stay_unless(available, successors, probabilities)
        successors = indices("successors", successors, successors.shape[0])
        rewards, *scale = checked_rewards(
            rewards, _paid(rewards, probabilities, available), reward_range
        )
        successors, probabilities, rewards = _merge_repeats(
            successors, floats(probabilities), rewards
        )
        return _assemble(successors, probabilities, rewards, available, start, bernoulli, *scale)

    @staticmethod
    def stack(mdps: Sequence["MDP"]) -> "MDP":
        """Stack MDPs with the same S and A for `jax.vmap`, padding their rows to one width."""
        twins: Any = [mdp.with_endings for mdp in mdps]
        mdps = [dataclasses.replace(mdp, with_endings=None) for mdp in mdps]
        if len({(mdp.rewards.shape, jax.tree.structure(rounded(mdp))) for mdp in mdps}) != 1:
            raise InputError("stack needs one or more MDPs with the same S, A and kind of reward")
        width, names = max(x.successors.shape[-1] for x in mdps), ("successors", "probabilities")
        any_offset = any(mdp.centred for mdp in mdps)

        def padded(mdp: MDP) -> MDP:
            own, extra = centred(mdp), [(0, width - mdp.successors.shape[-1])]
            extra = [(0, 0)] * mdp.rewards.ndim + extra
            lists: Any = {x: jnp.pad(getattr(mdp, x), extra) for x in names}
            paid = jax.tree.map(lambda x: jnp.pad(x, extra, mode="edge"), own.transition_rewards)
            zero = Offset(*jnp.zeros((2, *mdp.start.shape))) if any_offset else None
            own = dataclasses.replace(own, transition_rewards=paid, **lists)
            return shifted(own, offset_of(mdp) or zero)

        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(padded, mdps))
        return dataclasses.replace(stacked, with_endings=MDP.stack(twins) if all(twins) else None)


def _check_rows(table: Any, available: Any) -> None:
    """Refuse a bad row of probabilities, unless it is traced or its action is unavailable."""
    if is_traced(table):
        return
    if is_traced(available):  # an empty row may yet be ruled out
        available = (table > 0).any(-1)
    table = replace_rows(available, table, np.arange(table.shape[-1]) == 0)
    refuse_pairs(~np.isfinite(table), table, "a transition probability is {}")
    refuse_pairs(table < 0, table, "a transition probability is negative ({:.7g})")
    sums, hint = table.sum(-1, dtype=np.float64), ""
    bad = abs(sums - 1) > ROW_TOLERANCE
    if table.shape[0] == table.shape[2] and np.allclose(table.sum(0, dtype=np.float64), 1):
        hint = "; the first axis does, but the next state belongs on the last"
    elif bad.any() and sums[bad][0] == 0:
        hint = "; if the action cannot be taken there, say so with available, an [S, A] mask"
    refuse_pairs(bad, sums, "the probabilities sum to {:.7g}, not 1" + hint)


def _stay_unless(available: Any, successors: Any, probabilities: Any) -> tuple[Any, Any]:
    """Make each unavailable action stay in place, so that every row is a distribution."""
    state, _, slot = np.indices(successors.shape, np.int32, sparse=True)
    return replace_rows(available, successors, state), replace_rows(
        available, probabilities, slot == 0
    )


def _paid(rewards: Any, probabilities: Any, available: Any) -> Any:
    """Return which entries of the rewards a step can pay."""
    return available[..., None] & (probabilities != 0) if rewards.ndim == 3 else available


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
        rewards = within_own_range(paid[0] + shift, paid[0])
    return successors, merged, rewards


def _assemble(
    successors: Any,
    probabilities: Any,
    rewards: Array,
    available: Any,
    start: Any,
    bernoulli: Any,
    bounds: Any,
    offset: Any,
) -> MDP:
    start = numbers("start", start)
    if start.size != 1:
        raise InputError(f"start must be one state, not an array of shape {list(start.shape)}")
    probabilities, by_outcome = _normalised(floats(probabilities)), rewards.ndim == 3
    if by_outcome and bernoulli:
        raise InputError("bernoulli=True needs [S, A] mean rewards, not rewards by transition")
    means = _mean_rewards(probabilities, rewards) if by_outcome else rewards
    mdp = MDP(
        successors=jnp.asarray(successors, jnp.int32),
        probabilities=probabilities,
        rewards=jnp.where(available, means, -jnp.inf),
        start=indices("start", start.reshape(()), successors.shape[0]),
        reward_range=bounds,
        bernoulli=bool(bernoulli),
        transition_rewards=rewards if by_outcome else None,
    )
    return shifted(mdp, offset)


@jax.jit
def _mean_rewards(probabilities: Array, rewards: Array) -> Array:
    return within_own_range(rows.total(probabilities * rewards), rewards)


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
    names = ("probabilities", *FIELDS, "initial", "centred")
    return dataclasses.replace(mdp, **{x: jax.tree.map(floats, getattr(mdp, x)) for x in names})


def shifted(mdp: MDP, offset: Offset | None) -> MDP:
    """Add an offset to the rewards of an MDP that has none, and keep their digits."""
    if offset is None:
        return mdp
    own = [getattr(mdp, name) for name in FIELDS]
    fields = dict(zip(FIELDS, restored(offset, own), strict=True))
    return dataclasses.replace(mdp, centred=Centred(offset, *own), **fields)


def offset_of(mdp: MDP) -> Offset | None:
    return mdp.centred and mdp.centred.offset


def centred(mdp: MDP) -> MDP:
    """Return the MDP with `offset_of(mdp)` taken from its rewards. All arithmetic uses this one."""
    if mdp.centred is None:
        return mdp
    offset, *stored = mdp.centred
    fields = jax.tree.map(offset.centre, [getattr(mdp, name) for name in FIELDS], stored)
    return dataclasses.replace(mdp, centred=None, **dict(zip(FIELDS, fields, strict=True)))


def rounded(mdp: MDP) -> MDP:
    """Return the MDP that the public fields describe."""
    return dataclasses.replace(mdp, centred=None)


@jax.jit
def is_valid(mdp: MDP) -> Array:
    """Repeat the constructors' checks on an MDP whose arrays were traced."""
    mdp = centred(mdp)
    low, high = mdp.reward_range
    means = jnp.where(mdp.available, mdp.rewards, low)
    paid = means if mdp.transition_rewards is None else mdp.transition_rewards
    return (
        ((mdp.probabilities >= 0) & (mdp.successors >= 0) & (mdp.successors < mdp.n_states)).all()
        & _sums_to_one(rows.total(mdp.probabilities)).all()
        & ((paid >= low) & (paid <= high)).all()
        & mdp.available.any(-1).all()
        & (mdp.initial is None or _sums_to_one(mdp.initial.sum()) & (mdp.initial >= 0).all())
        & (low < high)
        & jnp.isfinite(high - low)
        & (mdp.start >= 0)
        & (mdp.start < mdp.n_states)
    )


def unit_rewards(mdp: MDP) -> Array:
    own = centred(mdp)
    return to_unit(own.rewards, own.reward_range)


def mask_of(mdp: MDP) -> Array | None:
    """Return the available actions, or None if all are known to be, which saves masking them."""
    if not is_traced(mdp.rewards) and np.all(np.asarray(mdp.rewards) != -np.inf):
        return None
    return mdp.available


def identity(mdp: MDP) -> MDP:
    """Return what to hash: the public fields alone, unless rounding has really changed them."""
    mdp = dataclasses.replace(mdp, with_endings=None)
    if mdp.centred is None:
        return mdp
    offset, *stored = mdp.centred
    paid, span = np.isfinite(mdp.rewards), np.ptp(np.asarray(stored[1]))
    lost = np.asarray(offset.subtracted_from(mdp.rewards))[paid] - np.asarray(stored[0])[paid]
    return mdp if abs(lost).max() > 1e-5 * span else rounded(mdp)
