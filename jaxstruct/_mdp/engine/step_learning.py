"""One run of a learner that decides at every step. Both schedules take the same steps."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import floats, random, schedule
from jaxstruct._core.native import native
from jaxstruct._mdp.engine.recording import INIT, Progress, Recorder, Request
from jaxstruct._mdp.engine.results import Run
from jaxstruct._mdp.engine.sampler import at
from jaxstruct._mdp.engine.single_steps import Chance
from jaxstruct._mdp.engine.stepping import Trajectory
from jaxstruct._mdp.engine.truth import GroundTruth
from jaxstruct._mdp.protocol import StepLearner, checked_action, checked_memory, first_memory
from jaxstruct._runtime import Status

_WINDOW, _BLOCK = 512, 64  # steps drawn at once on a CPU; steps for each round trip elsewhere
_ELSEWHERE: Any = None  # the trajectory is carried in the `_State`, and not twice


class _State(NamedTuple):
    trajectory: Trajectory
    memory: Any
    # The next. If a step chose its own, it would read the memory that it writes, and XLA would
    # copy the memory at every step.
    action: Array
    is_valid: Array  # whether every action so far was available


def run_steps(key: Array, truth: GroundTruth, learner: StepLearner, request: Request) -> Run:
    recorder, is_vectorised = Recorder(key, truth, learner, request), schedule.is_parallel()
    environment, actions = recorder.environment, truth.mdp.n_actions
    mask = None if truth.mask is None else truth.mask.ravel()

    def choose(words: tuple[Array, Array], memory: Any, state: Array) -> Array:
        return checked_action(
            learner, random.from_words(jnp.stack(words)), memory, state.astype(jnp.int32)
        )

    def step(now: _State, chance: Chance) -> _State:
        state, action = now.trajectory.state.astype(jnp.int32), now.action
        is_valid = now.is_valid & (action >= 0) & (action < actions)  # if not, indices are clamped
        if mask is not None:
            is_valid &= at(mask, state * actions + action)
        after, reward, arrival = environment.step(now.trajectory, action, chance)
        memory = checked_memory(
            learner, now.memory, state, action, reward, arrival.astype(jnp.int32)
        )
        return _State(after, memory, choose(chance.choice, memory, after.state), is_valid)

    def steps(now: _State, count: Array) -> _State:
        """Take up to a window of steps. Their count is the same in every lane."""
        chances = environment.chances(now.trajectory.time, _BLOCK if is_vectorised else _WINDOW)

        def loop(now: _State) -> _State:
            last = count.astype(jnp.uint32)
            return lax.fori_loop(jnp.uint32(0), last, lambda i, x: step(x, chances.of_step(i)), now)

        return loop(now) if is_vectorised else native(loop, now)

    def block(_: Array, now: _State) -> _State:
        chances = environment.chances(now.trajectory.time, _BLOCK)
        return lax.scan(lambda now, chance: (step(now, chance), None), now, chances)[0]

    def to_next_stop(state: tuple[_State, Progress]) -> tuple[_State, Progress]:
        now, progress = state
        count = recorder.next_stop(progress) - now.trajectory.time
        if is_vectorised:
            count = schedule.least(count)
            now = steps(lax.fori_loop(jnp.int32(0), count // _BLOCK, block, now), count % _BLOCK)
        else:
            windows = (count - 1) // _WINDOW + 1
            now = lax.fori_loop(
                jnp.int32(0),
                windows,
                lambda i, now: steps(now, jnp.minimum(count - i * _WINDOW, _WINDOW)),
                now,
            )
        nothing_pooled = (floats(0), floats(0)) if request.misclustering else ()
        return now, recorder.record(progress, now.trajectory, nothing_pooled)._replace(
            trajectory=_ELSEWHERE
        )

    def goes_on(state: tuple[_State, Progress]) -> Array:
        going = (state[0].trajectory.time < request.end) & state[0].is_valid & (status == Status.OK)
        return schedule.any_run(going)

    memory, status = (
        first_memory(learner, recorder.keys[INIT], recorder.briefing()),
        recorder.first_status(),
    )
    first, words = (
        environment.initial(),
        environment.chances(jnp.int32(-1), 1).of_step(jnp.uint32(0)).choice,
    )
    start = _State(first, memory, choose(words, memory, first.state), jnp.bool_(True))
    progress = recorder.start(start.trajectory)._replace(trajectory=_ELSEWHERE)
    start, status, progress, _ = recorder.resumed(start, status, progress)
    end, progress = lax.while_loop(goes_on, to_next_stop, (start, progress))
    status = jnp.where(end.is_valid | (status != Status.OK), status, int(Status.INVALID_PLAN))
    no_set, zero = floats(jnp.nan) if request.coverage else None, jnp.int32(0)
    fields = {
        "episodes": zero,
        "cap_hits": zero,
        "state": recorder.snapshot(end.trajectory.time, end, status, progress),
    }
    return recorder.finish(progress._replace(trajectory=end.trajectory), status, no_set, **fields)
