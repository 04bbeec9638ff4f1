"""Follows a plan until its budget ends it. A `Runner` takes the follower that suits the policy."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import rows
from jaxstruct._core.native import native
from jaxstruct._mdp.engine import blocks, stepping
from jaxstruct._mdp.engine.sampler import added, at, thresholds_of
from jaxstruct._mdp.engine.single_steps import Chance, Environment
from jaxstruct._mdp.engine.stepping import PolicyTable, Trajectory
from jaxstruct._mdp.protocol import UNLIMITED, Budget, Learner

_WINDOW, _BLOCK = 256, 64  # steps drawn at once on a CPU; steps for each round trip elsewhere


class Stationary:
    """Follows one action for each state, in an MDP that never restarts."""

    def __init__(
        self, environment: Environment, learner: Learner, block: int | None = None
    ) -> None:
        self._key, self._sampler, self._learner = environment.key, environment.sampler, learner
        self._block = block or blocks.block_length(environment.mdp.n_states)
        self.initial = environment.initial

    def begin(self, actions: Array, budget: Budget, now: Trajectory) -> tuple[Any, Trajectory]:
        sampler, learner = self._sampler, self._learner
        row = 0 * actions if learner._acts_at_random else actions  # which joins a state's rows
        policy = PolicyTable.of(sampler, row, budget.classes, learner._limits_pairs)
        return policy, now.with_budget(sampler, actions, budget)

    def can_step(self, policy: Any, now: Trajectory, stop: Array) -> Array:
        return stepping.can_step(policy, now, stop)

    def advance(self, policy: Any, now: Trajectory, stop: Array, parallel: bool) -> Trajectory:
        if parallel:
            return blocks.advance(self._key, self._sampler, policy, now, stop, self._block)
        return stepping.advance(self._key, self._sampler, policy, now, stop)


class _Tables(NamedTuple):
    choices: Array  # [stage·S] actions, or [stage·S, A] thresholds that a word is compared with
    classes: Array  # [S·A] the index of each pair's class budget among the counters
    watched: Array | None  # [S, 2A] those of the budgets that a state's next step could draw on


class General:
    """Follows a policy of probabilities, or any policy in an episodic MDP.

    The counters end with the budgets by class and by pair, and then how many have been used up.
    """

    def __init__(self, environment: Environment, learner: Learner) -> None:
        self._environment, self._length = environment, environment.length
        self._states, self._actions = environment.mdp.rewards.shape
        self._pairs, self._limits_pairs = self._states * self._actions, learner._limits_pairs
        self._first = stepping.first_budget(environment.sampler)

    def initial(self) -> Trajectory:
        now = self._environment.initial()
        return self._with_budgets(now, jnp.zeros(2 * self._pairs, jnp.int32), used_up=1)

    def _with_budgets(self, now: Trajectory, budgets: Array, used_up: int) -> Trajectory:
        parts = now.counters[: self._first], budgets, jnp.full(1, used_up, jnp.int32)
        return now._replace(counters=jnp.concatenate(parts))

    def begin(self, policy: Array, budget: Budget, now: Trajectory) -> tuple[Any, Trajectory]:
        classes, watched = self._first + jnp.maximum(budget.classes, 0).astype(jnp.uint32), None
        if jnp.issubdtype(policy.dtype, jnp.integer):
            choices = policy.ravel().astype(jnp.uint32)
        else:
            choices = thresholds_of(policy / policy.sum(-1, keepdims=True)).reshape(
                -1, self._actions
            )
        if self._length is None:
            own = self._first + self._pairs + jnp.arange(self._pairs, dtype=jnp.uint32)
            both = jnp.stack([classes, own.reshape(classes.shape)])
            likeliest = jnp.take_along_axis(both, policy.argmax(-1)[None, :, None], 2)
            watched = jnp.hstack(jnp.where(policy > 0, both, likeliest))
        left = jnp.clip(jnp.append(budget.per_class, budget.per_pair), 1, UNLIMITED).astype(
            jnp.int32
        )
        return _Tables(choices, classes.ravel(), watched), self._with_budgets(now, left, used_up=0)

    def can_step(self, policy: Any, now: Trajectory, stop: Array) -> Array:
        if self._length is None:
            return (now.time < stop) & (
                rows.take(now.counters, at(policy.watched, now.state)) > 0
            ).all()
        return (now.time < stop) & (
            (now.counters[-1] == 0) | (lax.rem(now.time, jnp.int32(self._length)) > 0)
        )

    def _step(
        self, policy: _Tables, now: Trajectory, chance: Chance, count: Array | int
    ) -> Trajectory:
        row = now.state
        if len(policy.choices) > self._states and chance.stage is not None:
            row += chance.stage * self._states
        action = at(policy.choices, row)
        if action.ndim:
            action = (chance.choice[0] & ~jnp.uint32(1) < action[1:]).sum(dtype=jnp.uint32)
        pair = now.state * self._actions + action
        after = self._environment.step(now, action, chance, count).after
        counters, last = after.counters, jnp.uint32(after.counters.size - 1)
        budgets = [at(policy.classes, pair), self._first + self._pairs + pair]
        for index in budgets if self._limits_pairs else budgets[:1]:
            counters = added(counters, index, -count)
            if self._length is not None:
                counters = added(
                    counters, last, count * (at(counters, index) == 0).astype(jnp.int32)
                )
        return after._replace(counters=counters)

    def advance(self, policy: Any, start: Trajectory, stop: Array, parallel: bool) -> Trajectory:
        def one_of_a_block(now: Trajectory, chance: Chance) -> tuple[Trajectory, None]:
            return self._step(
                policy, now, chance, self.can_step(policy, now, stop).astype(jnp.int32)
            ), None

        if parallel:
            return lax.scan(one_of_a_block, start, self._environment.chances(start.time, _BLOCK))[0]

        def window(now: Trajectory) -> Trajectory:
            first, chances = now.time, self._environment.chances(now.time, _WINDOW)
            last = first + jnp.minimum(stop - first, _WINDOW)

            def step(now: Trajectory) -> Trajectory:
                return self._step(
                    policy, now, chances.of_step((now.time - first).astype(jnp.uint32)), 1
                )

            def loop(now: Trajectory) -> Trajectory:
                return lax.while_loop(lambda now: self.can_step(policy, now, last), step, now)

            return native(loop, now)

        return lax.while_loop(lambda now: self.can_step(policy, now, stop), window, start)
