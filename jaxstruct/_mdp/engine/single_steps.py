"""Single steps of the environment under any action, restarts included.

`stepping` is faster where the policy is one action for each state and nothing restarts.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import floats, random
from jaxstruct._mdp.engine.sampler import Sampler, added, at, thresholds_of
from jaxstruct._mdp.engine.stepping import Step, Trajectory, increments
from jaxstruct._mdp.model import MDP, unit_rewards

_OUTCOME, _CHOICE, _RESTART = range(3)  # step t draws these from the positions (t, 0) to (t, 2)


class Chance(NamedTuple):
    """All that is random or timed in one step, or in each of several."""

    draw: Array  # picks the outcome
    reward_word: Array
    choice: tuple[Array, Array]  # two words for a choice of action
    stage: Array | None
    restart: Array | None  # the state after this step, if it ends an episode

    def of_step(self, index: Array) -> "Chance":
        return jax.tree.map(lambda table: at(table, index), self)


class Taken(NamedTuple):
    after: Trajectory
    reward: Array  # rescaled to [0, 1]
    next_state: Array  # before any restart


@dataclasses.dataclass
class Environment:
    key: Array
    mdp: MDP
    sampler: Sampler

    def __post_init__(self) -> None:
        self.length, paid = self.mdp.episode_length, self.sampler.rewards
        self._rewards = (unit_rewards(self.mdp) if paid is None else paid).ravel()

    def initial(self) -> Trajectory:
        if self.length is None:
            return Trajectory.initial(self.sampler, self.mdp.start)
        first = Trajectory.initial(self.sampler, self._restarts(jnp.full(1, -1))[0])
        return first._replace(
            stage_visits=jnp.zeros(self.length * self.mdp.rewards.size, jnp.int32)
        )

    def _restarts(self, times: Array) -> Array:
        if self.mdp.initial is None:
            return jnp.full(times.shape, self.mdp.start, jnp.uint32)
        words = random.bits(self.key, times, _RESTART)[0]
        passed = jnp.searchsorted(~thresholds_of(self.mdp.initial), ~(words & ~jnp.uint32(1)))
        return (passed - 1).astype(jnp.uint32)

    def chances(self, first: Array, count: int) -> Chance:
        """Draw for the `count` steps from time `first`, all at once."""
        times = first + jnp.arange(count, dtype=jnp.int32)
        words, reward_words = random.bits(self.key, times, _OUTCOME)
        return Chance(
            draw=self.sampler.draws(words),
            reward_word=reward_words,
            choice=random.bits(self.key, times, _CHOICE),
            stage=None if self.length is None else times.astype(jnp.uint32) % self.length,
            restart=None if self.length is None else self._restarts(times),
        )

    def step(self, now: Trajectory, action: Array, chance: Chance, count: Array | int = 1) -> Taken:
        """Take a step, or with a `count` of 0 leave everything as it is."""
        sampler, counters, visits = self.sampler, now.counters, now.stage_visits
        pair = now.state * self.mdp.n_actions + action.astype(jnp.uint32)
        entry, arrival = sampler.outcome(pair, chance.draw)
        changes = increments(sampler, at, Step(entry, arrival, []), chance.reward_word)
        for index, amount in changes:
            counters = added(counters, index, count * amount)
        if self.mdp.bernoulli:
            reward = floats(changes[-1][1])
        else:
            reward = at(self._rewards, pair if sampler.rewards is None else entry)
        state = arrival
        if self.length is not None and visits is not None:
            assert chance.stage is not None
            assert chance.restart is not None
            visits = added(visits, chance.stage * self.mdp.rewards.size + pair, count)
            state = jnp.where(chance.stage == self.length - 1, chance.restart, arrival)
        state = state if isinstance(count, int) else jnp.where(count > 0, state, now.state)
        return Taken(Trajectory(now.time + count, state, counters, visits), reward, arrival)
