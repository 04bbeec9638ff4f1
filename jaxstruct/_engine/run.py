"""One run: a loop over episodes, each a plan and then steps up to each checkpoint."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import random, segments
from jaxstruct._core.checks import InputError, expect_shape, floats
from jaxstruct._core.pytree import PyTree, static
from jaxstruct._core.status import Status
from jaxstruct._engine import stepping
from jaxstruct._engine.results import Run, Trace
from jaxstruct._engine.truth import Truth, brief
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


class _State(NamedTuple):
    tally: stepping.Tally
    state: Array
    memory: Any
    checkpoint: Array  # the next to be reached
    curves: Array  # [checkpoints, 2 or 4]: regret, pseudo-regret, then the mis-clustering measures
    episodes: Array
    cap_hits: Array
    status: Array
    left: Array | None
    trace: Trace | None


def run_once(key: Array, truth: Truth, learner: Learner, request: Request) -> Run:
    mdp, times = truth.mdp, request.times
    sampler, unit = stepping.Sampler.of(mdp), unit_rewards(mdp)
    keys = random.children(key, 4)
    step_key, plan_key = keys[STEPPING], keys[PLANNING]

    def episode(before: _State) -> _State:
        counts = before.tally.counts(sampler, unit, floats([0, 1]))
        plan, memory = learner.plan(random.child(plan_key, before.episodes), before.memory, counts)
        usable = _check_plan(plan, mdp, request)
        stop = jnp.where(usable, times[-1], 0)
        measures = (
            misclustering(counts, plan.budget.classes, truth.classes)
            if request.misclustering
            else ()
        )
        route, walk = stepping.begin(sampler, plan, before.tally, before.state)
        Leg = tuple[stepping.Walk, Array, Array]

        def to_checkpoint(leg: Leg) -> Leg:
            walk, checkpoint, curves = leg
            walk = stepping.advance(step_key, sampler, route, walk, times[checkpoint])
            pseudo_regret = (walk.tally.visits(mdp) * truth.gaps).sum()
            row = jnp.stack([walk.tally.regret(mdp, truth.gain), pseudo_regret, *measures])
            # A row written short of its checkpoint is written again by the next episode.
            reached = walk.tally.time == times[checkpoint]
            return walk, checkpoint + reached, curves.at[checkpoint].set(row)

        walk, checkpoint, curves = lax.while_loop(
            lambda leg: stepping.can_step(route, leg[0], stop),
            to_checkpoint,
            (walk, before.checkpoint, before.curves),
        )
        left = before.left
        if left is not None and plan.confidence is not None:
            left |= ~plan.confidence.contains(mdp)
        return _State(
            tally=walk.tally,
            state=walk.state(sampler),
            memory=memory,
            checkpoint=checkpoint,
            curves=curves,
            episodes=before.episodes + 1,
            cap_hits=before.cap_hits + jnp.logical_not(plan.converged),
            status=jnp.where(usable, before.status, jnp.int32(Status.INVALID_PLAN)),
            left=left,
            trace=before.trace and _traced(before.trace, before, plan, mdp),
        )

    zero = jnp.int32(0)
    briefing = brief(keys[BRIEFING], truth, learner)
    end = lax.while_loop(
        lambda now: (now.tally.time < times[-1]) & (now.status == Status.OK),
        episode,
        _State(
            tally=stepping.Tally.empty(sampler),
            state=mdp.start,
            memory=learner.init(keys[INIT], briefing),
            checkpoint=zero,
            curves=jnp.zeros((times.size, 4 if request.misclustering else 2)),
            episodes=zero,
            cap_hits=zero,
            status=jnp.where(learner.is_valid(), truth.status, jnp.int32(Status.INVALID_PARAMETER)),
            left=jnp.bool_(False) if request.coverage else None,
            trace=_blank_trace(request.trace_length, mdp) if request.trace_length else None,
        ),
    )
    curves = jnp.where(end.status == Status.OK, end.curves.T, jnp.nan)
    return Run(
        times=times,
        regret=curves[0],
        pseudo_regret=curves[1],
        counts=end.tally.counts(sampler, mdp.rewards, mdp.reward_range),
        episodes=end.episodes,
        cap_hits=end.cap_hits,
        status=end.status,
        left_confidence_set=end.left,
        misclustering_ratio=curves[2] if request.misclustering else None,
        misclustering_bias=curves[3] if request.misclustering else None,
        trace=end.trace,
    )


def _check_plan(plan: Plan, mdp: MDP, request: Request) -> Array:
    """Refuse a malformed plan while tracing; return whether its indices are in range."""
    if not isinstance(plan, Plan) or not isinstance(plan.budget, Budget):
        raise InputError("a learner's plan() must return (Plan(policy=..., budget=...), memory)")
    if request.coverage and plan.confidence is None:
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


def _blank_trace(length: int, mdp: MDP) -> Trace:
    return Trace(
        start=jnp.full(length, -1, jnp.int32),
        policy=jnp.full((length, mdp.n_states), -1, jnp.int32),
        classes=jnp.full((length, *mdp.rewards.shape), -1, jnp.int32),
        gain=jnp.full(length, jnp.nan, mdp.rewards.dtype),
    )


def _traced(trace: Trace, before: _State, plan: Plan, mdp: MDP) -> Trace:
    low, high = mdp.reward_range
    row = Trace(
        start=before.tally.time,
        policy=plan.policy.astype(jnp.int32),
        classes=segments.renumber(plan.budget.classes),
        gain=low + (high - low) * plan.gain,
    )
    return jax.tree.map(lambda rows, x: rows.at[before.episodes].set(x, mode="drop"), trace, row)
