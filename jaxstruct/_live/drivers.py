"""Drives either kind of learner one step at a time, from Python numbers.

A driver's `state` is a dictionary of all that changes, as pytrees of arrays.
"""

import dataclasses
import functools
import hashlib
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import devices, floats, random
from jaxstruct._live.tally import Tally, as_counts
from jaxstruct._mdp.engine import decisions
from jaxstruct._mdp.engine.decisions import INIT, PLANNING, STEPPING
from jaxstruct._mdp.engine.logged import Steps, replay
from jaxstruct._mdp.episode_rule import Budget, could_overspend
from jaxstruct._mdp.protocol import Briefing, Learner, Memory, StepLearner
from jaxstruct._runtime.status import Status, raise_for

Step = tuple[int, int, float, int]  # the state, the action, the reward in [0, 1], the next state


@functools.partial(jax.jit, static_argnums=0)
def plan(
    length: int | None,
    learner: Learner,
    key: Array,
    number: Array,
    memory: Memory,
    arrays: tuple[Array, ...],
    mask: Array | None,
    state: Array,
) -> tuple[Array, Budget, Array, Memory]:
    """Return a plan's policy and budget, whether it can be played, and the new memory."""
    counts = dataclasses.replace(as_counts(arrays, mask), state=state)
    key = random.child(key, PLANNING)
    made, memory = decisions.decide(learner, key, number, memory, counts, length)
    return made.policy, made.budget, made.is_playable, memory


class _PlanningState(TypedDict):
    memory: Memory
    plans: int
    policy: np.ndarray
    classes: np.ndarray
    per_class: np.ndarray  # the budgets that are left
    per_pair: np.ndarray


class _SteppingState(TypedDict):
    memory: Memory
    waiting: np.ndarray  # see `_observe_then_act`


class Planning:
    """Follows a plan in NumPy, and calls JAX only for the next one."""

    def __init__(self, key: Array, learner: Learner, briefing: Briefing, tally: Tally) -> None:
        self._key, self._learner, self._length = key, learner, briefing.episode_length
        self._available, self.tally = np.asarray(briefing.available), tally
        self._seed = jax.random.key_data(random.child(key, STEPPING)).tolist()
        blank = np.zeros(self._available.shape, np.int32)
        self._device = devices.local_devices()[0]
        self.state: _PlanningState = {
            "memory": learner.init(random.child(key, INIT), briefing),
            "plans": 0,
            "policy": blank[:, 0],
            "classes": blank,
            "per_class": blank.ravel().copy(),
            "per_pair": blank.copy(),
        }

    def _actions(self, state: int, time: int) -> np.ndarray:
        """Return the policy's action in a state, or its [A] probabilities."""
        policy = self.state["policy"]
        has_stages = policy.ndim > (2 if policy.dtype.kind == "f" else 1)
        return policy[time % len(policy), state] if has_stages else policy[state]

    def _is_due(self, state: int, time: int) -> bool:
        own = self.state
        if self._length is not None:
            return not own["plans"] or (
                time % self._length == 0 and min(own["per_class"].min(), own["per_pair"].min()) <= 0
            )
        left = own["classes"], own["per_class"], own["per_pair"]
        return bool(could_overspend(own["policy"], state, *left))

    def _replan(self, state: int) -> None:
        own, mask = self.state, None if self._available.all() else self._available
        arguments = (
            np.int32(own["plans"]),
            own["memory"],
            self.tally.arrays(),
            mask,
            np.int32(state),
        )
        with jax.default_device(self._device):
            *made, memory = plan(self._length, self._learner, self._key, *arguments)
        policy, budget, is_playable = jax.device_get(made)
        raise_for(Status.OK if is_playable else Status.INVALID_PLAN)
        self.state = _PlanningState(
            memory=memory,
            plans=own["plans"] + 1,
            policy=policy,
            classes=budget.classes,
            per_class=np.maximum(budget.per_class, 1),
            per_pair=np.maximum(budget.per_pair, 1),
        )

    def act(self, state: int, time: int) -> int:
        if self._is_due(state, time):
            self._replan(state)
        if not (actions := self._actions(state, time)).ndim:
            return int(actions)
        # The draw depends on the time alone, so a restored agent makes the same one.
        digest = hashlib.blake2b(repr((self._seed, time)).encode(), digest_size=6).digest()
        edges = actions.cumsum(dtype=float)
        return int(edges.searchsorted(edges[-1] * int.from_bytes(digest) / 2**48, "right"))

    def observe(self, step: Step, time: int) -> None:
        own, pair = self.state, step[:2]
        own["per_pair"][pair] -= 1
        own["per_class"][own["classes"][pair]] -= 1


def _observe_then_act(
    learner: StepLearner, key: Array, memory: Memory, numbers: Array
) -> tuple[Array, Memory]:
    """`numbers` holds whether there is a step to observe, that step, the state and the time."""
    is_new, before, action, bits, arrival, state, time = numbers
    step = before, action, floats(lax.bitcast_convert_type(bits, jnp.float32)), arrival
    memory = lax.cond(is_new > 0, lambda: decisions.observe(learner, memory, *step), lambda: memory)
    return decisions.act(learner, random.bits(key, time, 0), memory, state), memory


class Stepping:
    """Calls JAX once a step. An observation waits, and goes with the next request for an action."""

    def __init__(self, key: Array, learner: StepLearner, briefing: Briefing, tally: Tally) -> None:
        self._learner, self._available, self.tally = learner, np.asarray(briefing.available), tally
        self._key = random.child(key, STEPPING)
        memory = decisions.with_fixed_types(learner.init(random.child(key, INIT), briefing))
        if tally.tables["transitions"].any():
            steps = Steps.shuffled(as_counts(tally.arrays(), None), jax.random.key_data(key))
            memory = replay(learner, memory, steps, briefing.available)
        self._device = devices.local_devices()[0]
        self.state: _SteppingState = {
            "memory": jax.tree.map(jnp.copy, memory),
            "waiting": np.zeros(7, np.int32),
        }
        self._call = jax.jit(
            functools.partial(_observe_then_act, learner, self._key), donate_argnums=0
        )

    def _flush(self, state: int, time: int) -> int:
        own = self.state
        numbers = own["waiting"]
        numbers[5:] = state, time
        with jax.default_device(self._device):
            action, own["memory"] = self._call(own["memory"], numbers)
        own["waiting"] = np.zeros(7, np.int32)
        return np.asarray(action).item()

    def act(self, state: int, time: int) -> int:
        action = self._flush(state, time)
        if not (0 <= action < self._available.shape[1] and self._available[state, action]):
            raise_for(Status.INVALID_PLAN)
        return action

    def observe(self, step: Step, time: int) -> None:
        if self.state["waiting"][0]:
            self._flush(step[0], time)
        self.state["waiting"][:5] = 1, step[0], step[1], np.float32(step[2]).view(np.int32), step[3]
