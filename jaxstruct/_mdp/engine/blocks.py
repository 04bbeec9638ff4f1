"""Takes a block of steps with no loop in it, for devices on which loop iterations are slow."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import materialize, random, rows, schedule
from jaxstruct._mdp.engine.policy_tables import PolicyTable
from jaxstruct._mdp.engine.sampler import Sampler
from jaxstruct._mdp.engine.trajectory import Step, Trajectory

_SHORTEST, LONGEST = 16, 4096  # steps in a block
_CHAIN = 8  # dependent lookups in one kernel; each one more doubles XLA's compile time
_GROUP = 32  # steps that the budget test compares with each other
# A longer block takes each step from every state. This many such steps, over all lanes, should
# take a large GPU about as long as launching the block's kernels does.
_WORK = 2**26


def block_length(states: int, longest: int = LONGEST) -> int:
    """Return the steps in a block: many for a narrow batch or a small MDP, and otherwise few."""
    affordable = _WORK // (states * schedule.width())
    return (
        min(longest, 1 << affordable.bit_length() - 1) if affordable >= 4 * _SHORTEST else _SHORTEST
    )


def take_steps(
    key: Array, sampler: Sampler, policy: PolicyTable, now: Trajectory, stop: Array, block: int
) -> Trajectory:
    """Take the steps of `policy_tables.take_steps`, but one `block` of them at most."""
    states = len(sampler.successors)
    offset = jnp.arange(block, dtype=jnp.int32)
    state_words, reward_words = random.bits(key, now.time + offset, 0)
    draws = materialize(sampler.draws(state_words))

    def outcome(state: Array, step: Array) -> Step:
        return policy.step(sampler, rows.take, state, rows.take(draws, step))

    # Roll the path forward as though no budget ran out, and then keep the steps before one did.
    if offset.size > _SHORTEST:
        maps = outcome(jnp.arange(states, dtype=jnp.uint32), offset[:, None]).state
        maps = jnp.broadcast_to(maps, (block, states))  # with one successor, no draw is read
        path = _path(maps.astype(np.min_scalar_type(states - 1)), now.state).astype(jnp.uint32)
    else:
        chain = [now.state]
        for step in jnp.unstack(offset[:-1]):
            chain.append(materialize(outcome(chain[-1], step).state))
        path = jnp.stack(chain)
    allowed = _within_budgets(
        policy.table[:: policy.ranks, : policy.n_budgets].T, path, now.counters
    )
    length = jnp.where(allowed & (offset < stop - now.time), offset.size, offset).min()

    steps = outcome(path, offset)
    changes = steps.increments(sampler, rows.take, reward_words)
    indices = jnp.concatenate([index for index, _ in changes])
    amounts = jnp.concatenate([jnp.where(offset < length, jnp.int32(x), 0) for _, x in changes])
    return Trajectory(
        time=now.time + length,
        state=jnp.where(length > 0, rows.take(steps.state, jnp.maximum(length - 1, 0)), now.state),
        counters=now.counters.at[indices].add(amounts, mode="promise_in_bounds"),
    )


def _path(maps: Array, first: Array) -> Array:
    """Return the state before each step, given each step's [S] map from state to next state.

    Stretches of maps are composed, the path through the results is found in the same way, and each
    stretch is then replayed from its start. The number of steps is a power of two.
    """
    (steps, states), chain = maps.shape, min(len(maps), _CHAIN)
    identity = jnp.arange(states, dtype=maps.dtype)
    table = materialize(jnp.vstack([maps, identity]).ravel())

    def follow(state: Array, begin: np.ndarray, count: np.ndarray | int) -> Array:
        def move(i: Array, state: Array) -> Array:
            step = jnp.where(i < count, begin + i, steps)
            return rows.take(table, step * states + state.astype(jnp.int32))

        return lax.fori_loop(np.int32(0), np.int32(chain), move, state, unroll=True)

    starts, step = first.astype(maps.dtype)[None], np.arange(steps, dtype=np.int32)
    if steps > chain:
        every = jnp.broadcast_to(identity, (steps // chain, states))
        starts = _path(follow(every, step[::chain, None], chain), first)
    return materialize(follow(jnp.repeat(starts, chain), step // chain * chain, step % chain))


def _within_budgets(budgets: Array, path: Array, counters: Array) -> Array:
    """Return whether each step of a path has some of its [budget, state] budgets left."""
    groups = path.reshape(-1, min(path.size, _GROUP))
    used = budgets[:, groups]  # [budget, group, step]

    def earlier(size: int) -> np.ndarray:
        return np.tri(size, k=-1, dtype=bool)

    same = used[..., None] == used[..., None, :]
    spent = (same & earlier(groups.shape[1])).sum(-1, dtype=jnp.int32)
    if len(groups) > 1:
        by_group = (budgets[:, None, :, None] == used[:, :, None]).sum(-1, dtype=jnp.int32)
        before = jnp.where(earlier(len(groups))[..., None], by_group[:, None], 0)
        before = before.sum(2, dtype=jnp.int32)  # [budget, group, state]
        spent += jnp.take_along_axis(before, groups[None], axis=2, mode="promise_in_bounds")
    return (spent < rows.take(counters, used)).all(0).ravel()
