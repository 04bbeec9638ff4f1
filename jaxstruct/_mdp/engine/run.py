"""One run of a learner that plans, as operations on its state."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import random
from jaxstruct._core.checks import InputError, floats
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.engine import plans
from jaxstruct._mdp.engine.certificates import certify
from jaxstruct._mdp.engine.followers import General, Stationary
from jaxstruct._mdp.engine.recording import INIT, PLANNING, Progress, Recorder, Request
from jaxstruct._mdp.engine.results import Run, Trace
from jaxstruct._mdp.engine.sampler import Totals
from jaxstruct._mdp.engine.truth import GroundTruth
from jaxstruct._mdp.model import unit_rewards
from jaxstruct._mdp.protocol import Budget, Learner, Plan
from jaxstruct._mdp.ragged import RaggedCounts
from jaxstruct._mdp.structure.quality import misclustering
from jaxstruct._runtime import Status


class Episode(NamedTuple):
    """The part of a run's state that changes only between episodes."""

    policy: Any  # in the follower's form
    memory: Any
    measures: tuple[Array, ...]  # the mis-clustering ratio and bias, if requested
    number: Array  # counted from 1
    cap_hits: Array
    status: Array
    lost_truth: Array | None  # 1 once a confidence set has lacked the MDP; NaN without a set
    trace: Trace | None
    last: tuple[Array, Array]  # the policy and the classes, as the learner gave them


State = tuple[Episode, Progress]


class Runner:
    """The operations of one run: start, plan, advance and finish. A schedule orders them."""

    def __init__(self, key: Array, truth: GroundTruth, learner: Learner, request: Request) -> None:
        self._truth, self._learner, self._request, self._mdp = truth, learner, request, truth.mdp
        self._unit, is_endless = unit_rewards(truth.mdp), truth.mdp.episode_length is None
        self._joins_rows = learner._acts_at_random and is_endless
        self._recorder = recorder = Recorder(key, truth, learner, request, self._joins_rows)
        self._memory = learner.init(recorder.keys[INIT], recorder.briefing())
        self._blank = jnp.zeros(truth.mdp.n_states, jnp.int32)  # a policy of the learner's form
        if not (is_endless and learner._plans_actions):
            form = jax.eval_shape(self._first_policy)
            self._blank = jnp.zeros(form.shape, form.dtype)
        self._policy_type = (
            jnp.int32 if jnp.issubdtype(self._blank.dtype, jnp.integer) else jnp.result_type(float)
        )
        is_stationary = is_endless and self._blank.ndim == 1
        if request.certificates and not is_stationary:
            raise InputError(
                "certificates=True needs a policy of one action for each state, and no restarts"
            )
        self._follower = (Stationary if is_stationary else General)(recorder.environment, learner)

    def _first_policy(self) -> Array:
        now = self._recorder.environment.initial()
        counts = self._counts(now.totals(self._recorder.sampler), now.state)
        return self._plan(jnp.int32(0), self._memory, counts)[0].policy

    def _counts(self, totals: Totals, state: Array, ragged: bool = False) -> Counts:
        """Return the table that the learner sees."""
        counts = totals.counts(self._recorder.sampler, self._unit, floats([0, 1]), ragged)
        return dataclasses.replace(counts, mask=self._truth.mask, state=state.astype(jnp.int32))

    def _plan(self, number: Array, memory: Any, counts: Counts) -> tuple[Plan, Any]:
        learner, request = self._learner, self._request
        plan, memory = learner.plan(
            random.child(self._recorder.keys[PLANNING], number), memory, counts
        )
        plans.check_form(plan, counts.n_states, counts.n_actions, self._mdp.episode_length)
        if request.coverage and not request.coverage_as_float and plan.confidence is None:
            raise InputError("coverage=True needs a learner whose Plan has a confidence set")
        policy = plans.policy_of(plan, counts, learner._acts_at_random and not self._joins_rows)
        return dataclasses.replace(plan, policy=policy), memory

    def start(self) -> State:
        """Return the initial state. Its budgets are zero, so the run starts by planning."""
        request, zero, trajectory = self._request, jnp.int32(0), self._follower.initial()
        labels = jnp.zeros(self._unit.shape, jnp.int32)
        budget = Budget(classes=labels, per_class=labels.ravel(), per_pair=labels)
        episode = Episode(
            policy=self._follower.begin(self._blank, budget, trajectory)[0],
            memory=self._memory,
            measures=(floats(0), floats(0)) if request.misclustering else (),
            number=zero,
            cap_hits=zero,
            status=self._recorder.first_status(),
            lost_truth=floats(0) if request.coverage else None,
            trace=self._blank_trace() if request.trace_length else None,
            last=(self._blank.astype(self._policy_type), labels),
        )
        own, status, now, trace = self._recorder.resumed(
            *self._parts((episode, self._recorder.start(trajectory)))
        )
        return own._replace(status=status, trace=trace), now

    @staticmethod
    def _parts(state: State) -> tuple[Any, ...]:
        """Split a state into the parts that the recorder keeps between legs."""
        episode, now = state
        blank: dict = {"status": None, "trace": None}
        return episode._replace(**blank), episode.status, now, episode.trace

    def is_running(self, state: State) -> Array:
        return state[1].trajectory.time < self._end(state[0])

    def can_step(self, episode: Episode, now: Progress) -> Array:
        return self._follower.can_step(episode.policy, now.trajectory, self._end(episode))

    def _end(self, episode: Episode) -> Array:
        return jnp.where(episode.status == Status.OK, self._request.end, 0)

    def replan(self, before: State, idle: Array | None = None) -> State:
        """Begin the next episode. An `idle` lane's plan is discarded, so it plans on no data."""
        ((_, memory, measures, number, cap_hits, status, lost, trace, _), now), mdp = (
            before,
            self._mdp,
        )
        sampler = self._recorder.sampler
        totals, state = now.trajectory.totals(sampler), now.trajectory.state
        seen = totals if idle is None else jax.tree.map(lambda x: jnp.where(idle, 0, x), totals)
        counts = self._counts(seen, state, self._learner._reads_ragged_counts)
        plan, memory = self._plan(number, memory, counts)
        status = jnp.where(plans.is_playable(plan, counts), status, int(Status.INVALID_PLAN))
        policy, trajectory = self._follower.begin(plan.policy, plan.budget, now.trajectory)
        if isinstance(counts, RaggedCounts):  # their set reads the MDP's rows in this order
            mdp = dataclasses.replace(
                mdp, successors=sampler.successors, probabilities=sampler.chances
            )
            counts = self._counts(seen, state)
        if lost is not None:
            held = plan.confidence
            lost = floats(jnp.nan) if held is None else jnp.where(held.contains(mdp), lost, 1)
        if measures:
            measures = tuple(misclustering(counts, plan.budget.classes, self._truth.classes))
        if trace:
            row = self._trace_row(plan, totals.time, state.astype(jnp.int32))
            trace = jax.tree.map(lambda rows, x: rows.at[number].set(x, mode="drop"), trace, row)
        cap_hits += jnp.logical_not(plan.converged)
        last = plan.policy.astype(self._policy_type), plan.budget.classes.astype(jnp.int32)
        episode = Episode(policy, memory, measures, number + 1, cap_hits, status, lost, trace, last)
        return episode, now._replace(trajectory=trajectory)

    def _blank_trace(self) -> Trace:
        def rows(fill: float, shape: tuple[int, ...] = (), dtype: Any = float) -> Array:
            return jnp.full((self._request.trace_length, *shape), fill, dtype)

        names = ("lower", "upper", "certificate") if self._request.certificates else ()
        return Trace(
            start=rows(-1, (), jnp.int32),
            state=rows(-1, (), jnp.int32),
            policy=rows(-1, self._blank.shape, self._policy_type),
            classes=rows(-1, self._unit.shape, jnp.int32),
            **dict.fromkeys(("gain", *names), rows(jnp.nan)),
        )

    def _trace_row(self, plan: Plan, time: Array, state: Array) -> Trace:
        (low, high), mask = self._mdp.reward_range, self._truth.mask
        gains = {"gain": low + (high - low) * floats(plan.gain)}
        if self._request.certificates:
            lower, upper = certify(plan, mask, (floats(time) + 1) ** -0.5)
            gains |= {"lower": low + (high - low) * lower, "upper": low + (high - low) * upper}
            gains["certificate"] = (high - low) * (upper - lower)
        policy = plan.policy.astype(self._policy_type)
        return Trace(
            start=time,
            state=state,
            policy=jnp.full_like(policy, -1) if self._joins_rows else policy,
            classes=partitions.renumber(plan.budget.classes, mask),
            **gains,
        )

    def advance(self, episode: Episode, now: Progress, parallel: bool) -> Progress:
        """Step towards the next time at which something is measured."""
        stop = jnp.minimum(self._recorder.next_stop(now), self._end(episode))
        after = self._follower.advance(episode.policy, now.trajectory, stop, parallel)
        return self._recorder.record(now, after, episode.measures)

    def finish(self, state: State) -> Run:
        episode, now = state
        fields: dict = {
            "episodes": episode.number,
            "cap_hits": episode.cap_hits,
            "trace": episode.trace,
        }
        policy, classes = episode.last
        fields["policy"] = jnp.full_like(policy, -1) if self._joins_rows else policy
        fields["classes"] = partitions.renumber(classes, self._truth.mask)
        fields["state"] = self._recorder.snapshot(now.trajectory.time, *self._parts(state))
        return self._recorder.finish(now, episode.status, episode.lost_truth, **fields)
