"""What a run is asked to record, and how that is measured from its counts."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import PyTree, floats, random, static
from jaxstruct._mdp.engine import legs
from jaxstruct._mdp.engine.results import Run, Snapshot, Trace
from jaxstruct._mdp.engine.sampler import Sampler
from jaxstruct._mdp.engine.single_steps import Environment
from jaxstruct._mdp.engine.stepping import Trajectory
from jaxstruct._mdp.engine.truth import GroundTruth, make_briefing
from jaxstruct._mdp.protocol import Briefing, Learner
from jaxstruct._runtime import Status

# The children of a run's key. Episode e plans with child e of child PLANNING.
STEPPING, PLANNING, BRIEFING, INIT, RELABELLING, DRAWING = range(6)
DEFAULT_EPSILON = 0.1
_SOLVED_ONE_IN = 10  # a task is solved once more than one attempt in so many has succeeded


class Request(PyTree):
    """The options of a run. The times are traced, so a new horizon needs no new compilation."""

    times: Array
    epsilon: Array | float = DEFAULT_EPSILON  # the discounted gap above which a step is counted
    coverage: bool = static(False)
    misclustering: bool = static(False)
    trace_length: int = static(0)
    certificates: bool = static(False)
    relabel: bool = static(False)
    coverage_as_float: bool = static(False)  # so that a learner without a set can have NaN
    leg: legs.Leg | None = None  # if so, the run returns its state

    @property
    def end(self) -> Array:
        return self.times[-1] if self.leg is None else self.leg.until

    def of_run(self, number: Array) -> "Request":
        return dataclasses.replace(self, leg=self.leg and self.leg.of_run(number))


class Progress(NamedTuple):
    """The part of a run's state that changes within an episode."""

    trajectory: Trajectory
    checkpoint: Array  # the next to be reached
    curves: Array  # [checkpoints, curve]
    # The next time at which the task could be solved, or minus the time at which it was.
    next_test: Array | None


class Recorder:
    """Sets a run up, says when to measure it, and turns its last state into a `Run`."""

    def __init__(
        self,
        key: Array,
        truth: GroundTruth,
        learner: Learner,
        request: Request,
        joins_rows: bool = False,
        sampler: Sampler | None = None,
    ) -> None:
        """`key` may be the `keys` of another recorder, and `sampler` its sampler."""
        self._truth, self._learner, self._request, mdp = truth, learner, request, truth.mdp
        self.keys = list(key if key.ndim else random.children(key, 4))
        self.sampler = sampler or Sampler.of(mdp, joins_rows, truth.row_sizes, truth.levels)
        self.environment = Environment(self.keys[STEPPING], mdp, self.sampler)
        self._rewards, self._gaps = self._masked(mdp.rewards), self._masked(truth.gaps)
        self._names = ["regret", "pseudo_regret"]
        self._names += [] if truth.discounted_gaps is None else ["discounted_gaps", "large_gaps"]
        self._names += (
            ["misclustering_ratio", "misclustering_bias"] if request.misclustering else []
        )

    def _masked(self, table: Array) -> Array:
        """Replace the infinite figures of unavailable actions, which no visit ever multiplies."""
        return table if self._truth.mask is None else jnp.where(self._truth.mask, table, 0)

    def briefing(self) -> Briefing:
        return make_briefing(self.keys[BRIEFING], self._truth, self._learner)

    def first_status(self) -> Array:
        valid = self._learner.is_valid()
        return jnp.where(valid, self._truth.status, int(Status.INVALID_PARAMETER))

    def start(self, trajectory: Trajectory) -> Progress:
        curves, attempt = (
            jnp.zeros((self._request.times.size, len(self._names))),
            self._truth.mdp.attempt_length,
        )
        return Progress(
            trajectory, jnp.int32(0), curves, None if attempt is None else jnp.int32(attempt)
        )

    def resumed(
        self, own: Any, status: Array, now: Progress, trace: Trace | None = None
    ) -> tuple[Any, ...]:
        """Return those parts of a fresh run as they are at the start of the request's leg."""
        leg = self._request.leg
        if leg is None or leg.start is None:
            return own, status, now, trace
        tree = own, status, now.trajectory, now.next_test
        tree, curves, trace, is_same = legs.restored(
            leg.start, self._stamp(), tree, now.curves, trace
        )
        passed = (self._request.times <= leg.start.time).sum(dtype=jnp.int32)
        return (
            tree[0],
            legs.status_after(tree[1], status, is_same),
            Progress(tree[2], passed, curves, tree[3]),
            trace,
        )

    def snapshot(
        self, time: Array, own: Any, status: Array, now: Progress, trace: Trace | None = None
    ) -> Snapshot | None:
        if self._request.leg is None:
            return None
        tree = own, status, now.trajectory, now.next_test
        return legs.snapshot(self._stamp(), time, tree, now.curves, trace)

    def _stamp(self) -> Array:
        return legs.stamp_of(self.keys[STEPPING], self._truth.mdp)

    def _checkpoint(self, now: Progress) -> Array:
        times = self._request.times
        return times[jnp.minimum(now.checkpoint, times.size - 1)]

    def next_stop(self, now: Progress) -> Array:
        stop = self._checkpoint(now)
        if self._request.leg is not None:
            stop = jnp.minimum(stop, self._request.end)
        if now.next_test is None:
            return stop
        return jnp.where(now.next_test > 0, jnp.minimum(stop, now.next_test), stop)

    def record(self, before: Progress, after: Trajectory, more: tuple[Array, ...] = ()) -> Progress:
        """Move on to `after`. If that is a checkpoint, write its row, which `more` ends."""
        reached = after.time == self._checkpoint(before)
        row = lax.cond(
            reached,
            lambda: jnp.stack([*self.measure(after), *more]),
            lambda: jnp.zeros_like(before.curves[0]),
        )
        curves, test = before.curves.at[before.checkpoint].set(row, mode="drop"), before.next_test
        if test is not None:
            test = lax.cond(after.time == test, lambda: self._test(after), lambda: before.next_test)
        return Progress(after, before.checkpoint + reached, curves, test)

    def measure(self, now: Trajectory) -> list[Array]:
        truth, totals = self._truth, now.totals(self.sampler)
        visits = totals.visits(self.sampler)
        regret = totals.regret(self.sampler, self._rewards, truth.mdp.reward_range, truth.gain)
        if now.stage_visits is not None and truth.relative_values is not None:
            # An episode under way is credited with the best that can still be earned in it.
            visits, stage = now.stage_visits.reshape(self._gaps.shape), now.time % len(self._gaps)
            regret += (visits[0].sum(-1) * truth.relative_values[0]).sum()
            regret -= jnp.where(stage > 0, truth.relative_values[stage, now.state], 0)
        row = [regret, (visits * self._gaps).sum()]
        if truth.discounted_gaps is not None:
            gaps = self._masked(truth.discounted_gaps)
            row += [
                (visits * gaps).sum(),
                floats(jnp.where(gaps > self._request.epsilon, visits, 0).sum()),
            ]
        return row

    def _test(self, now: Trajectory) -> Array:
        """Return the `next_test` after this one, which supposes that every attempt will succeed."""
        mdp, visits = self._truth.mdp, now.totals(self.sampler).visits(self.sampler)
        length: Any = mdp.attempt_length
        successes = jnp.where(mdp.rewards == mdp.rewards.max(), visits, 0).sum(dtype=jnp.int32)
        attempts = now.time // length
        short = attempts - _SOLVED_ONE_IN * jnp.minimum(successes, attempts // _SOLVED_ONE_IN + 1)
        wait = jnp.minimum((short // (_SOLVED_ONE_IN - 1) + 1) * length, 2**31 - 1 - now.time)
        return jnp.where(short < 0, -now.time, now.time + wait)

    def finish(self, now: Progress, status: Array, lost_truth: Array | None, **fields: Any) -> Run:
        mdp, totals = self._truth.mdp, now.trajectory.totals(self.sampler)
        if lost_truth is not None and not self._request.coverage_as_float:
            lost_truth = lost_truth > 0
        curves = jnp.where(status == Status.OK, now.curves.T, jnp.nan)
        counts = totals.counts(self.sampler, self._rewards, mdp.reward_range)
        if now.next_test is not None:
            time = jnp.where(
                now.next_test < 0, floats(-now.next_test), floats(self._request.times[-1]) + 1
            )
            fields["time_to_solve"] = jnp.where(status == Status.OK, time, jnp.nan)
        return Run(
            times=self._request.times,
            counts=dataclasses.replace(
                counts, mask=mdp.available, state=now.trajectory.state.astype(jnp.int32)
            ),
            status=status,
            left_confidence_set=lost_truth,
            **dict(zip(self._names, curves, strict=True)),
            **fields,
        )
