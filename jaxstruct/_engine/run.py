"""The moves that make up one run: plan, step and record. A schedule puts them in order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import random, segments
from jaxstruct._core.checks import InputError, expect_shape, floats
from jaxstruct._core.pytree import PyTree, static
from jaxstruct._core.status import Status
from jaxstruct._engine import stepping
from jaxstruct._engine.results import Run, Trace
from jaxstruct._engine.truth import Truth, brief
from jaxstruct._learners.baselines import RandomPlay
from jaxstruct._learners.certificates import certify
from jaxstruct._learners.protocol import Budget, Learner, Plan
from jaxstruct._mdp.model import MDP, unit_rewards
from jaxstruct._structure.quality import misclustering

# The children of a run's key. Episode e plans with child e of child PLANNING.
STEPPING, PLANNING, BRIEFING, INIT, RELABELLING = range(5)


class Request(PyTree):
    """What to record. The times are traced, so a new horizon needs no new compilation."""

    times: Array
    coverage: bool = static(False)
    misclustering: bool = static(False)
    trace_length: int = static(0)
    certificates: bool = static(False)
    needs_set: bool = static(True)  # if not, a learner without a set just has no coverage


class Ledger(NamedTuple):
    """What changes only between episodes."""

    route: stepping.Route
    memory: Any
    measures: tuple[Array, ...]  # the mis-clustering ratio and bias, if requested
    episodes: Array
    cap_hits: Array
    status: Array
    left: Array | None
    trace: Trace | None


class Leg(NamedTuple):
    """What changes within an episode."""

    walk: stepping.Walk
    checkpoint: Array  # the next to be reached
    curves: Array  # [checkpoints, 2 or 4]: regret, pseudo-regret, then the measures


State = tuple[Ledger, Leg]


class Runner:
    def __init__(self, key: Array, truth: Truth, learner: Learner, request: Request) -> None:
        self._truth, self._learner, self._request = truth, learner, request
        self._mdp, self._times = truth.mdp, request.times
        self._random, self._has_set = isinstance(learner, RandomPlay), False
        self._sampler = stepping.Sampler.of(truth.mdp, self._random)
        self._unit = unit_rewards(truth.mdp)
        self._keys = list(random.children(key, 4))

    def start(self) -> State:
        learner, request, zero = self._learner, self._request, jnp.int32(0)
        route, walk = stepping.before_any_plan(self._sampler, self._mdp.start)
        briefing = brief(self._keys[BRIEFING], self._truth, learner)
        ledger = Ledger(
            route=route,
            memory=learner.init(self._keys[INIT], briefing),
            measures=(floats(0),) * (2 * request.misclustering),
            episodes=zero,
            cap_hits=zero,
            status=jnp.where(learner.is_valid(), self._truth.status, int(Status.INVALID_PARAMETER)),
            left=jnp.bool_(False) if request.coverage else None,
            trace=_blank_trace(request, self._mdp) if request.trace_length else None,
        )
        return ledger, Leg(walk, zero, jnp.zeros((self._times.size, 2 + len(ledger.measures))))

    def is_running(self, state: State) -> Array:
        return state[1].walk.tally.time < self._end(state[0])

    def can_step(self, ledger: Ledger, leg: Leg) -> Array:
        return stepping.can_step(ledger.route, leg.walk, self._end(ledger))

    def _end(self, ledger: Ledger) -> Array:
        return jnp.where(ledger.status == Status.OK, self._times[-1], 0)

    def replan(self, state: State, idle: Array | None = None) -> State:
        """Begin the next episode. An `idle` lane, whose plan is not used, gets an easy problem."""
        (ledger, leg), mdp = state, self._mdp
        tally = leg.walk.tally
        seen = tally if idle is None else jax.tree.map(lambda x: jnp.where(idle, 0, x), tally)
        counts = seen.counts(self._sampler, self._unit, floats([0, 1]))
        key = random.child(self._keys[PLANNING], ledger.episodes)
        plan, memory = self._learner.plan(key, ledger.memory, counts)
        usable = _check_plan(plan, mdp, self._request)
        route, walk = stepping.begin(self._sampler, plan, tally, leg.walk.state(self._sampler))
        left, self._has_set = ledger.left, plan.confidence is not None
        if left is not None and plan.confidence is not None:
            left |= ~plan.confidence.contains(mdp)
        return Ledger(
            route=route,
            memory=memory,
            measures=ledger.measures
            and tuple(misclustering(counts, plan.budget.classes, self._truth.classes)),
            episodes=ledger.episodes + 1,
            cap_hits=ledger.cap_hits + jnp.logical_not(plan.converged),
            status=jnp.where(usable, ledger.status, int(Status.INVALID_PLAN)),
            left=left,
            trace=ledger.trace and self._traced(ledger.trace, ledger.episodes, walk, plan),
        ), leg._replace(walk=walk)

    def _traced(self, trace: Trace, episode: Array, walk: stepping.Walk, plan: Plan) -> Trace:
        (low, high), time = self._mdp.reward_range, walk.tally.time
        gains = {"gain": plan.gain}
        if self._request.certificates:
            gains["lower"], gains["upper"] = certify(plan, tolerance=(floats(time) + 1) ** -0.5)
        row = Trace(
            start=time,
            state=walk.state(self._sampler),
            policy=jnp.where(self._random, -1, plan.policy.astype(jnp.int32)),
            classes=segments.renumber(plan.budget.classes),
            **{name: low + (high - low) * gain for name, gain in gains.items()},
        )
        return jax.tree.map(lambda rows, x: rows.at[episode].set(x, mode="drop"), trace, row)

    def move(self, ledger: Ledger, leg: Leg, advance: Callable[..., stepping.Walk]) -> Leg:
        """Step towards the next checkpoint, and write its row.

        A row written short of its checkpoint is written again by a later move.
        """
        target = self._times[jnp.minimum(leg.checkpoint, self._times.size - 1)]
        stop = jnp.minimum(target, self._end(ledger))
        walk = advance(self._keys[STEPPING], self._sampler, ledger.route, leg.walk, stop)
        regret = walk.tally.regret(self._sampler, self._mdp, self._truth.gain)
        pseudo_regret = (walk.tally.visits(self._mdp) * self._truth.gaps).sum()
        row = jnp.stack([regret, pseudo_regret, *ledger.measures])
        curves = leg.curves.at[leg.checkpoint].set(row, mode="drop")
        return Leg(walk, leg.checkpoint + (walk.tally.time == target), curves)

    def finish(self, state: State) -> Run:
        (ledger, leg), mdp = state, self._mdp
        regret, pseudo_regret, *measures = jnp.where(
            ledger.status == Status.OK, leg.curves.T, jnp.nan
        )
        return Run(
            times=self._times,
            regret=regret,
            pseudo_regret=pseudo_regret,
            counts=leg.walk.tally.counts(self._sampler, mdp.rewards, mdp.reward_range),
            episodes=ledger.episodes,
            cap_hits=ledger.cap_hits,
            status=ledger.status,
            left_confidence_set=ledger.left if self._has_set else None,
            misclustering_ratio=measures[0] if measures else None,
            misclustering_bias=measures[1] if measures else None,
            trace=ledger.trace,
        )


def _check_plan(plan: Plan, mdp: MDP, request: Request) -> Array:
    """Refuse a malformed plan while tracing; return whether its indices are in range."""
    if not isinstance(plan, Plan) or not isinstance(plan.budget, Budget):
        raise InputError("a learner's plan() must return (Plan(policy=..., budget=...), memory)")
    if request.coverage and request.needs_set and plan.confidence is None:
        raise InputError("coverage=True needs a learner whose Plan has a confidence set")
    budget, pairs = plan.budget, mdp.rewards.shape
    for name, table, shape, axes in (
        ("Plan.policy", plan.policy, pairs[:1], "[S]"),
        ("Budget.classes", budget.classes, pairs, "[S, A]"),
        ("Budget.per_class", budget.per_class, (mdp.rewards.size,), "[S·A]"),
        ("Budget.per_pair", budget.per_pair, pairs, "[S, A]"),
    ):
        expect_shape(name, jnp.asarray(table), shape, axes)
        if not jnp.issubdtype(jnp.result_type(table), jnp.integer):
            raise InputError(f"{name} must hold integers, not {jnp.result_type(table)}")
    known_class = (budget.classes >= 0) & (budget.classes < mdp.rewards.size)
    return (known_class & ((plan.policy >= 0) & (plan.policy < mdp.n_actions))[:, None]).all()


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
    )
