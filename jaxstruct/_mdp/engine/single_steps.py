"""Steps under any choice of actions, restarts included. Every run could be made of these.

`policy_tables` and `blocks` are faster where the policy is one action for each state and nothing
restarts.
"""

import dataclasses
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import floats, random, schedule
from jaxstruct._core.native import native
from jaxstruct._core.rows import added, at
from jaxstruct._mdp.engine.sampler import Sampler, thresholds_of
from jaxstruct._mdp.engine.trajectory import Step, Trajectory, class_budgets, pair_budgets
from jaxstruct._mdp.model import MDP, unit_rewards

_OUTCOME, _CHOICE, _RESTART = range(3)  # step t draws these from the positions (t, 0) to (t, 2)
_WINDOW, _BLOCK = 512, 64  # steps that are drawn at once, on the sequential and parallel schedules
Own = TypeVar("Own")


class Chance(NamedTuple):
    """All that is random or timed in one step, or in each of several."""

    draw: Array  # picks the outcome
    reward_word: Array
    choice: tuple[Array, Array]  # two words for a choice of action
    stage: Array | None
    restart: Array | None  # the state after this step, if it ends an episode

    def of_step(self, index: Array) -> "Chance":
        return jax.tree.map(lambda table: at(table, index.astype(jnp.uint32)), self)


class Taken(NamedTuple):
    after: Trajectory
    reward: Array  # rescaled to [0, 1]
    next_state: Array  # before any restart


class Walk(NamedTuple, Generic[Own]):
    """A trajectory, and what the chooser of its actions keeps."""

    trajectory: Trajectory
    own: Own


@dataclasses.dataclass
class Environment:
    key: Array
    mdp: MDP
    sampler: Sampler

    def __post_init__(self) -> None:
        self.sampler = self.sampler.unranked()  # only a policy's table uses ranks
        self.length, paid = self.mdp.episode_length, self.sampler.rewards
        self._rewards = (unit_rewards(self.mdp) if paid is None else paid).ravel()

    def initial(self) -> Trajectory:
        start = self.mdp.start if self.length is None else self._restarts(jnp.full(1, -1))[0]
        return Trajectory.initial(self.sampler, start, self.length)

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
        changes = Step(entry, arrival, []).increments(sampler, at, chance.reward_word)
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

    def walk(
        self,
        step: Callable[[Walk[Own], Chance, Array | int], Walk[Own]],
        start: Walk[Own],
        stop: Array,
        must_stop: Callable[[Trajectory], Array] | None = None,
    ) -> Walk[Own]:
        """Call `step` until time `stop`, or until `must_stop`. The parallel schedule may end early.

        The last argument of `step` is that of `Environment.step`. It is 1 without `must_stop`.
        """

        def can_step(now: Walk[Own], stop: Array) -> Array:
            in_time = now.trajectory.time < stop
            return in_time & ~must_stop(now.trajectory) if must_stop else in_time

        def window(now: Walk[Own]) -> Walk[Own]:
            first = now.trajectory.time
            size = _WINDOW // 2 if must_stop else _WINDOW  # stopping wastes the rest of a window
            chances, last = self.chances(first, size), first + jnp.minimum(stop - first, size)

            def one(now: Walk[Own]) -> Walk[Own]:
                return step(now, chances.of_step(now.trajectory.time - first), 1)

            return native(lambda now: lax.while_loop(lambda x: can_step(x, last), one, now), now)

        def block(now: Walk[Own]) -> Walk[Own]:
            def one(now: Walk[Own], chance: Chance) -> tuple[Walk[Own], None]:
                count = can_step(now, stop).astype(jnp.int32) if must_stop else 1
                return step(now, chance, count), None

            return lax.scan(one, now, self.chances(now.trajectory.time, _BLOCK))[0]

        if not schedule.is_parallel():
            return lax.while_loop(lambda now: can_step(now, stop), window, start)
        if must_stop:
            return block(start)
        # All runs take the same number of steps, so that no step needs a select for each run.
        count = schedule.least(stop - start.trajectory.time)
        now = lax.fori_loop(jnp.int32(0), count // _BLOCK, lambda _, now: block(now), start)
        last = self.chances(now.trajectory.time, _BLOCK)
        return lax.fori_loop(
            jnp.int32(0), count % _BLOCK, lambda i, now: step(now, last.of_step(i), 1), now
        )


def follow(
    environment: Environment, policy: Array, classes: Array, limits_pairs: bool
) -> Callable[[Trajectory, Array], Trajectory]:
    """Return a function that plays any policy up to a time, or until its budget ends it."""
    sampler, length = environment.sampler, environment.length
    states, actions = classes.shape
    class_budget = class_budgets(sampler) + jnp.maximum(classes, 0).astype(jnp.uint32).ravel()
    if jnp.issubdtype(policy.dtype, jnp.integer):
        choices = policy.ravel().astype(jnp.uint32)  # [stage·S] actions
    else:  # [stage·S, A] thresholds
        choices = thresholds_of(policy / policy.sum(-1, keepdims=True)).reshape(-1, actions)

    def step(walk: Walk[None], chance: Chance, count: Array | int) -> Walk[None]:
        now = walk.trajectory
        row = now.state
        if len(choices) > states and chance.stage is not None:
            row += chance.stage * states
        action = at(choices, row)
        if action.ndim:
            action = (chance.choice[0] & ~jnp.uint32(1) < action[1:]).sum(dtype=jnp.uint32)
        pair = now.state * actions + action
        after = environment.step(now, action, chance, count).after
        counters, used_up = after.counters, jnp.uint32(after.counters.size - 1)
        budgets = [at(class_budget, pair), pair_budgets(sampler) + pair]
        for index in budgets if limits_pairs else budgets[:1]:
            counters = added(counters, index, -count)
            if length is not None:
                is_spent = (at(counters, index) == 0).astype(jnp.int32)
                counters = added(counters, used_up, count * is_spent)
        return Walk(after._replace(counters=counters), None)

    def is_over(now: Trajectory) -> Array:
        return now.is_episode_over(sampler, policy, classes, length)

    return lambda start, stop: environment.walk(step, Walk(start, None), stop, is_over).trajectory
