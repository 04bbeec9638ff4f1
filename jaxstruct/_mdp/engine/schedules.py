"""The sequential and the parallel schedule. Both give the same counts for the same key."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import schedule
from jaxstruct._mdp.engine.recording import Progress, Request
from jaxstruct._mdp.engine.results import Run
from jaxstruct._mdp.engine.run import Runner, State
from jaxstruct._mdp.engine.step_learning import run_steps
from jaxstruct._mdp.engine.truth import GroundTruth
from jaxstruct._mdp.protocol import Learner, StepLearner

# Planning costs every lane the same, waiting or not, so it pays to let a queue build up.
_ONE_IN = 3  # lanes plan once no more than one in so many can still step


def run_sequential(key: Array, truth: GroundTruth, learner: Learner, request: Request) -> Run:
    if isinstance(learner, StepLearner):
        return run_steps(key, truth, learner, request)
    return in_turn(Runner(key, truth, learner, request), is_resumed=request.leg is not None)


def run_parallel(key: Array, truth: GroundTruth, learner: Learner, request: Request) -> Run:
    if isinstance(learner, StepLearner):
        return run_steps(key, truth, learner, request)
    return together(Runner(key, truth, learner, request))


def in_turn(runner: Any, is_resumed: bool = False) -> Any:
    """Make a run on a CPU: a loop over episodes, and within each a scalar loop over steps.

    `runner` has the methods of a `Runner`. A run that is resumed first ends its episode.
    """

    def steps(state: State) -> State:
        episode, now = state
        return episode, lax.while_loop(
            lambda now: runner.can_step(episode, now),
            lambda now: runner.advance(episode, now, parallel=False),
            now,
        )

    def one_episode(state: State) -> State:
        return steps(runner.replan(state))

    start = steps(runner.start()) if is_resumed else runner.start()
    return runner.finish(lax.while_loop(runner.is_running, one_episode, start))


def together(runner: Any) -> Any:
    """Make a run on an accelerator, as one lane of a `vmap` over `LANES`, in blocks of steps.

    Each lane keeps its own time. Lanes whose episode has ended wait, and then plan together.
    """

    def count(flag: Array) -> Array:
        return schedule.total(flag)

    def plan_then_step(state: State) -> State:
        running = runner.is_running(state)
        waiting = running & ~runner.can_step(*state)
        planned = runner.replan(state, idle=~waiting)
        episode, now = jax.tree.map(lambda new, old: jnp.where(waiting, new, old), planned, state)

        def few_are_waiting(now: Progress) -> Array:
            running = runner.is_running((episode, now))
            return count(_ONE_IN * runner.can_step(episode, now).astype(int) - running) > 0

        return episode, lax.while_loop(
            few_are_waiting,
            lambda now: runner.advance(episode, now, parallel=True),
            now,
        )

    end = lax.while_loop(
        lambda state: count(runner.is_running(state)) > 0, plan_then_step, runner.start()
    )
    return runner.finish(end)
