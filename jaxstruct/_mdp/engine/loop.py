"""The loop over episodes, which every run in an MDP goes through, on either schedule."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from jax import Array, lax

from jaxstruct._core import schedule

Progress = TypeVar("Progress")
# Planning costs every run of a parallel batch the same, waiting or not, so it pays to let a queue
# build up. Runs plan once no more than one in so many can still step.
_ONE_IN = 3


class Episodes(Protocol[Progress]):
    """One run, or one team's, as operations on the part of its state that changes."""

    @property
    def plans(self) -> bool:
        """False if the learner decides at every step, and so has one endless episode."""

    def is_running(self, now: Progress, until: Array) -> Array:
        """Whether the run is before time `until`, and has not failed."""

    def is_episode_over(self, now: Progress) -> Array: ...

    def plan(self, now: Progress, is_idle: Array | None) -> Progress:
        """Begin an episode. An idle run's plan is discarded, so it should be made on no data."""

    def follow(self, episode: Progress, until: Array) -> Callable[[Progress], Progress]:
        """Return a function that takes some of this episode's steps, and none past `until`."""


def run_until(run: Episodes[Progress], start: Progress, until: Array) -> Progress:
    """Plan and step by turns, up to time `until`. Both schedules take the same steps.

    On the parallel schedule each run keeps its own time. Those whose episode has ended wait, and
    then plan together.
    """

    def must_plan(now: Progress) -> Array:
        return run.is_running(now, until) & run.is_episode_over(now)

    def enough_can_step(now: Progress) -> Array:
        running = run.is_running(now, until)
        can_step = running & ~run.is_episode_over(now)
        if not schedule.is_parallel():
            return can_step
        return schedule.total(_ONE_IN * can_step.astype(int) - running) > 0

    def plan_then_step(now: Progress) -> Progress:
        if schedule.is_parallel():
            is_waiting = must_plan(now)
            now = schedule.where(is_waiting, run.plan(now, ~is_waiting), now)
        else:  # at most once; unlike a branch, a loop leaves the state in place
            now = lax.while_loop(must_plan, lambda now: run.plan(now, None), now)
        return lax.while_loop(enough_can_step, run.follow(now, until), now)

    body = plan_then_step if run.plans else run.follow(start, until)
    return lax.while_loop(lambda now: schedule.any_run(run.is_running(now, until)), body, start)
