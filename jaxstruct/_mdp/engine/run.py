"""One run in an MDP, as operations on its state."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import PyTree, random, static
from jaxstruct._core.checks import InputError, expect_shape, floats
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.engine import stepping
from jaxstruct._mdp.engine.certificates import certify
from jaxstruct._mdp.engine.results import Run, Trace
from jaxstruct._mdp.engine.sampler import Sampler, Totals
from jaxstruct._mdp.engine.stepping import PolicyTable, Trajectory
from jaxstruct._mdp.engine.truth import GroundTruth, make_briefing
from jaxstruct._mdp.model import MDP, unit_rewards
from jaxstruct._mdp.protocol import Budget, Learner, Plan
from jaxstruct._mdp.ragged import RaggedCounts
from jaxstruct._mdp.structure.quality import misclustering
from jaxstruct._runtime import Status

# The children of a run's key. Episode e plans with child e of child PLANNING.
STEPPING, PLANNING, BRIEFING, INIT, RELABELLING = range(5)


class Request(PyTree):
    """The options of a run. The times are traced, so a new horizon needs no new compilation."""

    times: Array
    coverage: bool = static(False)
    misclustering: bool = static(False)
    trace_length: int = static(0)
    certificates: bool = static(False)
    relabel: bool = static(False)
    coverage_as_float: bool = static(False)  # so that a learner without a set can have NaN


class Episode(NamedTuple):
    """The part of a run's state that changes only between episodes."""

    policy: PolicyTable
    memory: Any
    measures: tuple[Array, ...]  # the mis-clustering ratio and bias, if requested
    number: Array  # counted from 1
    cap_hits: Array
    status: Array
    lost_truth: Array | None  # 1 once a confidence set has lacked the MDP; NaN without a set
    trace: Trace | None


class Progress(NamedTuple):
    """The part of a run's state that changes within an episode."""

    trajectory: Trajectory
    checkpoint: Array  # the next to be reached
    curves: Array  # [checkpoints, 2 or 4]: regret, pseudo-regret, then the measures


State = tuple[Episode, Progress]


class Runner:
    """The operations of one run: start, plan, advance and finish. A schedule orders them."""

    def __init__(self, key: Array, truth: GroundTruth, learner: Learner, request: Request) -> None:
        self._truth, self._learner, self._request = truth, learner, request
        self._mdp, self._times, self._unit = truth.mdp, request.times, unit_rewards(truth.mdp)
        self._sampler = Sampler.of(
            truth.mdp, learner._acts_at_random, truth.row_sizes, truth.levels
        )
        self._rewards, self._gaps = (self._masked(x) for x in (truth.mdp.rewards, truth.gaps))
        self._keys = list(random.children(key, 4))

    def _masked(self, table: Array) -> Array:
        """Replace the infinite figures of unavailable actions, which no visit ever multiplies."""
        return table if self._truth.mask is None else jnp.where(self._truth.mask, table, 0)

    def _counts(self, totals: Totals, ragged: bool = False) -> Counts:
        """Return the table that the learner sees."""
        counts = totals.counts(self._sampler, self._unit, floats([0, 1]), ragged)
        return dataclasses.replace(counts, mask=self._truth.mask)

    def start(self) -> State:
        learner, request, zero = self._learner, self._request, jnp.int32(0)
        trajectory = Trajectory.initial(self._sampler, self._mdp.start)
        blank = jnp.zeros(self._unit.shape, jnp.int32)
        briefing = make_briefing(self._keys[BRIEFING], self._truth, learner)
        episode = Episode(
            policy=PolicyTable.of(self._sampler, blank[:, 0], blank, learner._limits_pairs),
            memory=learner.init(self._keys[INIT], briefing),
            measures=(floats(0), floats(0)) if request.misclustering else (),
            number=zero,
            cap_hits=zero,
            status=jnp.where(learner.is_valid(), self._truth.status, int(Status.INVALID_PARAMETER)),
            lost_truth=floats(0) if request.coverage else None,
            trace=_blank_trace(request, self._mdp) if request.trace_length else None,
        )
        curves = jnp.zeros((self._times.size, 2 + len(episode.measures)))
        return episode, Progress(trajectory, zero, curves)

    def is_running(self, state: State) -> Array:
        return state[1].trajectory.time < self._end(state[0])

    def can_step(self, episode: Episode, now: Progress) -> Array:
        return stepping.can_step(episode.policy, now.trajectory, self._end(episode))

    def _end(self, episode: Episode) -> Array:
        return jnp.where(episode.status == Status.OK, self._times[-1], 0)

    def replan(self, before: State, idle: Array | None = None) -> State:
        """Begin the next episode. An `idle` lane's plan is discarded, so it plans on no data."""
        ((_, memory, measures, number, cap_hits, status, lost, trace), now), mdp = before, self._mdp
        learner, sampler = self._learner, self._sampler
        totals, state = now.trajectory.totals(sampler), now.trajectory.state.astype(jnp.int32)
        seen = totals if idle is None else jax.tree.map(lambda x: jnp.where(idle, 0, x), totals)
        counts = self._counts(seen, learner._reads_ragged_counts)
        key = random.child(self._keys[PLANNING], number)
        plan, memory = learner.plan(key, memory, counts)
        status = jnp.where(
            _check_plan(plan, counts, self._request), status, int(Status.INVALID_PLAN)
        )
        actions = 0 * plan.policy if learner._acts_at_random else plan.policy  # the joined row
        policy = PolicyTable.of(sampler, actions, plan.budget.classes, learner._limits_pairs)
        trajectory = now.trajectory.with_budget(sampler, plan.policy, plan.budget)
        if lost is not None:
            held = plan.confidence
            if isinstance(counts, RaggedCounts):  # their set reads the MDP's rows in this order
                mdp = dataclasses.replace(
                    mdp, successors=sampler.successors, probabilities=sampler.chances
                )
            lost = floats(jnp.nan) if held is None else jnp.where(held.contains(mdp), lost, 1)
        if measures:
            counts = self._counts(seen) if isinstance(counts, RaggedCounts) else counts
            measures = tuple(misclustering(counts, plan.budget.classes, self._truth.classes))
        if trace:
            row = self._trace_row(plan, totals.time, state)
            trace = jax.tree.map(lambda rows, x: rows.at[number].set(x, mode="drop"), trace, row)
        cap_hits += jnp.logical_not(plan.converged)
        episode = Episode(policy, memory, measures, number + 1, cap_hits, status, lost, trace)
        return episode, now._replace(trajectory=trajectory)

    def _trace_row(self, plan: Plan, time: Array, state: Array) -> Trace:
        (low, high), gains = self._mdp.reward_range, {"gain": floats(plan.gain)}
        if self._request.certificates:
            gains["lower"], gains["upper"] = certify(
                plan, self._truth.mask, (floats(time) + 1) ** -0.5
            )
        return Trace(
            start=time,
            state=state,
            policy=jnp.where(self._learner._acts_at_random, -1, plan.policy.astype(jnp.int32)),
            classes=partitions.renumber(plan.budget.classes, self._truth.mask),
            certificate=(high - low) * (gains["upper"] - gains["lower"])
            if "upper" in gains
            else None,
            **{name: low + (high - low) * gain for name, gain in gains.items()},
        )

    def advance(self, episode: Episode, now: Progress, stepper: Callable[..., Any]) -> Progress:
        """Step towards the next checkpoint, and write its row if it is reached."""
        sampler, truth = self._sampler, self._truth
        target = self._times[jnp.minimum(now.checkpoint, self._times.size - 1)]
        stop = jnp.minimum(target, self._end(episode))
        after = stepper(self._keys[STEPPING], sampler, episode.policy, now.trajectory, stop)

        def measure() -> Array:
            totals = after.totals(sampler)
            regret = totals.regret(sampler, self._rewards, self._mdp.reward_range, truth.gain)
            pseudo_regret = (totals.visits(sampler) * self._gaps).sum()
            return jnp.stack([regret, pseudo_regret, *episode.measures])

        reached = after.time == target
        row = lax.cond(reached, measure, lambda: jnp.zeros_like(now.curves[0]))
        return Progress(
            after, now.checkpoint + reached, now.curves.at[now.checkpoint].set(row, mode="drop")
        )

    def finish(self, state: State) -> Run:
        (episode, now), mdp, lost = state, self._mdp, state[0].lost_truth
        if lost is not None and not self._request.coverage_as_float:
            lost = lost > 0
        curves = jnp.where(episode.status == Status.OK, now.curves.T, jnp.nan)
        totals = now.trajectory.totals(self._sampler)
        counts = totals.counts(self._sampler, self._rewards, mdp.reward_range)
        names = ("regret", "pseudo_regret", "misclustering_ratio", "misclustering_bias")
        return Run(
            times=self._times,
            counts=dataclasses.replace(counts, mask=mdp.available),
            episodes=episode.number,
            cap_hits=episode.cap_hits,
            status=episode.status,
            left_confidence_set=lost,
            trace=episode.trace,
            **dict(zip(names, curves, strict=False)),
        )


def _check_plan(plan: Plan, counts: Counts, request: Request) -> Array:
    """Refuse a malformed plan while tracing; return whether its indices are in range."""
    if not isinstance(plan, Plan) or not isinstance(plan.budget, Budget):
        raise InputError("a learner's plan() must return (Plan(policy=..., budget=...), memory)")
    if request.coverage and not request.coverage_as_float and plan.confidence is None:
        raise InputError("coverage=True needs a learner whose Plan has a confidence set")
    budget, pairs = plan.budget, counts.reward_sums.shape
    for name, table, shape, axes in (
        ("Plan.policy", plan.policy, pairs[:1], "[S]"),
        ("Budget.classes", budget.classes, pairs, "[S, A]"),
        ("Budget.per_class", budget.per_class, (counts.reward_sums.size,), "[S·A]"),
        ("Budget.per_pair", budget.per_pair, pairs, "[S, A]"),
    ):
        expect_shape(name, jnp.asarray(table), shape, axes)
        if not jnp.issubdtype(jnp.result_type(table), jnp.integer):
            raise InputError(f"{name} must hold integers, not {jnp.result_type(table)}")
    known_class = (budget.classes >= 0) & (budget.classes < counts.reward_sums.size)
    played = plan.policy[:, None] == jnp.arange(counts.n_actions)
    return (known_class | ~counts.available).all() & (played & counts.available).any(-1).all()


def _blank_trace(request: Request, mdp: MDP) -> Trace:
    length = request.trace_length
    never, unknown = jnp.full(length, -1, jnp.int32), jnp.full(length, jnp.nan, mdp.rewards.dtype)
    return Trace(
        start=never,
        state=never,
        policy=jnp.full((length, mdp.n_states), -1, jnp.int32),
        classes=jnp.full((length, *mdp.rewards.shape), -1, jnp.int32),
        gain=unknown,
        lower=unknown if request.certificates else None,
        upper=unknown if request.certificates else None,
        certificate=unknown if request.certificates else None,
    )
