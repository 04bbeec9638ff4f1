"""Two orders in which to make the same runs. Both give the same counts for the same key."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core.lanes import LANES
from jaxstruct._engine import blocks, stepping
from jaxstruct._engine.results import Run
from jaxstruct._engine.run import Leg, Request, Runner, State
from jaxstruct._engine.truth import Truth
from jaxstruct._learners.protocol import Learner

# Planning costs every lane the same, waiting or not, so it pays to let a queue build up.
_SHARE_WAITING = 0.5


def run_alone(key: Array, truth: Truth, learner: Learner, request: Request) -> Run:
    """For a CPU: a loop over episodes, and within each a scalar loop over steps."""
    runner = Runner(key, truth, learner, request)

    def episode(state: State) -> State:
        ledger, leg = runner.replan(state)
        return ledger, lax.while_loop(
            lambda leg: runner.can_step(ledger, leg),
            lambda leg: runner.move(ledger, leg, stepping.advance),
            leg,
        )

    return runner.finish(lax.while_loop(runner.is_running, episode, runner.start()))


def run_together(key: Array, truth: Truth, learner: Learner, request: Request) -> Run:
    """For an accelerator: one lane of a `vmap` over the axis `LANES`, a block of steps at a time.

    Each lane keeps its own clock. Those whose episode has ended wait, and plan together.
    """
    runner = Runner(key, truth, learner, request)

    def count(flag: Array) -> Array:
        return lax.psum(flag.astype(jnp.int32), LANES)

    def plan_then_step(state: State) -> State:
        running = runner.is_running(state)
        waiting = running & ~runner.can_step(*state)
        planned = runner.replan(state, idle=~waiting)
        ledger, leg = jax.tree.map(lambda new, old: jnp.where(waiting, new, old), planned, state)

        def few_are_waiting(leg: Leg) -> Array:
            stepping_lanes = count(runner.can_step(ledger, leg))
            return stepping_lanes > (1 - _SHARE_WAITING) * count(runner.is_running((ledger, leg)))

        return ledger, lax.while_loop(
            few_are_waiting, lambda leg: runner.move(ledger, leg, blocks.advance), leg
        )

    end = lax.while_loop(
        lambda state: count(runner.is_running(state)) > 0, plan_then_step, runner.start()
    )
    return runner.finish(end)
