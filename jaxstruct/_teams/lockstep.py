"""Steps all the agents of a team in one scalar loop, under policies of one action a state."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import materialize, random
from jaxstruct._core.native import native
from jaxstruct._core.rows import added, at
from jaxstruct._mdp.engine.policy_tables import PolicyTable
from jaxstruct._mdp.engine.sampler import Sampler
from jaxstruct._mdp.engine.trajectory import Trajectory

_WINDOW = 64  # steps whose random words are drawn at once


class _Position(NamedTuple):
    time: Array
    agent: Array  # whose turn it is
    states: Array
    counters: Array  # of all agents, end to end
    may_step: Array  # whether every agent that has moved has the budget for its next step


def take_steps(
    keys: Array, samplers: Sampler, policies: PolicyTable, start: Trajectory, stop: Array
) -> Trajectory:
    """Take those of `policy_tables.take_steps`, until `stop` or until any agent would overspend.

    Every argument but `stop` has a leading axis of agents. The samplers' rows must be narrow.
    """
    (agents, size), (_, states, actions, width) = start.counters.shape, samplers.successors.shape
    policy = dataclasses.replace(policies, table=lax.collapse(policies.table, 0, 2))
    first_sampler = jax.tree.map(lambda x: x[0], samplers)
    # With a key for each draw, all the draws of a window are one long vector.
    words_of_keys = materialize(jnp.repeat(jax.random.key_data(keys).T, _WINDOW, axis=1))
    offsets = jnp.arange(agents * _WINDOW, dtype=jnp.int32) & _WINDOW - 1

    def window(before: _Position) -> _Position:
        length = jnp.minimum(stop - before.time, _WINDOW).astype(jnp.uint32)
        words, reward_words = random.threefry(words_of_keys, before.time + offsets, 0)
        draws = first_sampler.draws(words)

        def step(now: _Position) -> _Position:
            agent, number, first = now.agent, now.agent * _WINDOW + now.time, now.agent * size
            taken = policy.step(
                first_sampler, at, agent * states + at(now.states, agent), at(draws, number)
            )
            counters = added(now.counters, first + taken.entry, 1)
            for index in taken.budgets:
                counters = added(counters, first + index, -1)
            if samplers.reward_thresholds is not None:
                pair = lax.div(taken.entry, jnp.uint32(width))
                chance = at(samplers.reward_thresholds.ravel(), agent * states * actions + pair)
                paid = (at(reward_words, number) >> 1 < chance).astype(jnp.int32)
                counters = added(counters, first + states * actions * width + pair, paid)
            has_budget = policy.has_budget(counters, agent * states + taken.state, first)
            is_last = agent == agents - 1
            return _Position(
                time=now.time + is_last,
                agent=jnp.where(is_last, 0, agent + 1),
                states=lax.dynamic_update_index_in_dim(
                    now.states, taken.state, agent, 0, allow_negative_indices=False
                ),
                counters=counters,
                may_step=now.may_step & has_budget,
            )

        def loop(now: _Position) -> _Position:
            return lax.while_loop(
                lambda x: (x.agent > 0) | (x.may_step & (x.time < length)), step, now
            )

        after = native(loop, before._replace(time=jnp.uint32(0)))
        return after._replace(time=before.time + after.time.astype(jnp.int32))

    now = _Position(
        start.time[0], jnp.uint32(0), start.state, start.counters.ravel(), jnp.bool_(True)
    )
    now = lax.while_loop(lambda x: x.may_step & (x.time < stop), window, now)
    return Trajectory(jnp.full(agents, now.time), now.states, now.counters.reshape(agents, size))
