"""One run of a team, with the operations that the MDP engine's schedules order."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import PyTree, floats, materialize, random, rows, schedule, static
from jaxstruct._core.limits import HORIZON
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import Counts, observed
from jaxstruct._mdp.engine import blocks, plans, recording
from jaxstruct._mdp.engine.followers import General, Stationary
from jaxstruct._mdp.engine.recording import DRAWING, INIT, PLANNING, STEPPING, Recorder
from jaxstruct._mdp.engine.sampler import Sampler
from jaxstruct._mdp.engine.stepping import Trajectory
from jaxstruct._mdp.engine.truth import GroundTruth
from jaxstruct._mdp.learners.planner import Planner
from jaxstruct._mdp.model import unit_rewards
from jaxstruct._mdp.protocol import Budget, doubling
from jaxstruct._runtime import Status
from jaxstruct._teams import lockstep, sharing
from jaxstruct._teams.sharing import Layout, Sums
from jaxstruct._teams.team import Run, Team
from jaxstruct._teams.types import Types

# Children of a run's key. Agent 0 has that key itself, so a team of one is a run of `simulate`.
_ROUNDING, _TRUSTING, _FIRST_AGENT = 7, 8, 16
_STATIC: Any = None
_BLOCK = 256  # steps at most, on an accelerator; a team's episodes are short


class Request(PyTree):
    times: Array
    agents: int = static(1)


class _Member(NamedTuple):
    """What is fixed for one agent, or with a leading axis for all."""

    keys: Array
    truth: GroundTruth
    sampler: Sampler  # without its static field


class _Round(NamedTuple):
    """The part of a run's state that changes only when the members plan."""

    policies: Any
    memories: Any
    peers: sharing.Peers
    heard: Sums | None  # from the other peers at the last talk, if talks have a period
    told: Array | None  # each agent's transition counts then
    next_talk: Array
    number: Array
    rounds: Array
    numbers_sent: Array
    cap_hits: Array
    status: Array


class _Progress(NamedTuple):
    trajectories: Trajectory
    checkpoint: Array
    curves: Array  # [checkpoints, curve, agent]

    @property
    def time(self) -> Array:
        return self.trajectories.time[0]


State = tuple[_Round, _Progress]


class Runner:
    def __init__(self, key: Array, types: Types, team: Team, request: Request) -> None:
        self._key, self._team, self._learner, self._times = key, team, team.learner, request.times
        self._agents, self._types = request.agents, min(types.count, request.agents)
        self._sharing = team.sharing if request.agents > 1 else "none"
        numbers = jnp.arange(request.agents, dtype=jnp.int32)
        truths = types.truths(random.child(key, DRAWING))
        self._status = truths.status.max()
        truths = jax.tree.map(lambda x: x[numbers % types.count], truths)
        keys = jnp.where(numbers == 0, key, random.child(key, _FIRST_AGENT + numbers))
        samplers = jax.vmap(lambda x: Sampler.of(x.mdp, levels=x.levels)._replace(slots=_STATIC))(
            truths
        )
        self._members = _Member(jax.vmap(lambda x: random.children(x, 4))(keys), truths, samplers)
        self._width, self._length = samplers.successors.shape[-1], truths.mdp.episode_length
        self._layout = Layout(samplers.successors, None)
        if self._types > 1 and self._sharing in ("all", "learned"):
            self._layout = Layout.joint(
                samplers.successors, samplers.chances, self._types, types.width
            )
        is_told_alike = self._types == 1 or not (self._learner.told() or truths.mask is not None)
        shares_all = self._sharing == "all" or (self._sharing == "oracle" and self._types == 1)
        self._plans_once = (
            shares_all and team.period is None and is_told_alike and self._learner._plans_alike
        )
        self._memories = jax.vmap(self._first_memory)(self._planners(self._members))
        self._blank = jax.tree.map(
            lambda x: jnp.zeros(x.shape[1:], x.dtype), jax.eval_shape(self._first_policies)
        )
        self._is_stationary = self._length is None and self._blank.ndim == 1

    def _planners(self, tree: Any) -> Any:
        """Keep the agents that plan."""
        return jax.tree.map(lambda x: x[:1], tree) if self._plans_once else tree

    def _recorder(self, member: _Member) -> Recorder:
        request, sampler = (
            recording.Request(times=self._times),
            member.sampler._replace(slots=self._width),
        )
        return Recorder(member.keys, member.truth, self._learner, request, sampler=sampler)

    def _follower(self, member: _Member) -> Any:
        environment = self._recorder(member).environment
        if not self._is_stationary:
            return General(environment, self._learner)
        block = blocks.block_length(self._agents * environment.mdp.n_states, _BLOCK)
        return Stationary(environment, self._learner, block)

    def _first_memory(self, member: _Member) -> Any:
        return self._learner.init(member.keys[INIT], self._recorder(member).briefing())

    def _first_policies(self) -> Array:
        now = jax.vmap(lambda x: self._recorder(x).environment.initial())(self._members)
        counts = self._counts(self._own(now), now)
        return self._plans(jnp.int32(0), self._memories, counts)[0]

    def _own(self, now: Trajectory) -> Sums:
        def own(member: _Member, now: Trajectory) -> Sums:
            totals, unit = now.totals(member.sampler), unit_rewards(member.truth.mdp)
            unit = jnp.where(member.truth.mdp.available, unit, 0)
            sums, variances = totals.reward_moments(member.sampler, unit, floats([0, 1]))
            visits = floats(totals.visits(member.sampler))
            return Sums(
                totals.transitions, sums, visits * variances + sums**2 / jnp.maximum(visits, 1)
            )

        sums = jax.vmap(own)(self._members, now)
        return sums._replace(transitions=self._layout.placed(sums.transitions))

    def _counts(self, sums: Sums, now: Trajectory) -> Counts:
        """Return the tables that the learners see."""

        def table(successors: Array, sums: Sums, mask: Array | None, state: Array) -> Counts:
            transitions = sums.transitions if mask is None else sums.transitions * mask[..., None]
            visits = floats(rows.total(transitions))
            rewards, n = jnp.clip(sums.rewards, 0, visits), jnp.maximum(visits, 1)
            variances = jnp.maximum(sums.squares / n - (rewards / n) ** 2, 0) * (visits > 0)
            counts = observed(successors, transitions, rewards, floats([0, 1]), variances)
            return dataclasses.replace(counts, mask=mask, state=state.astype(jnp.int32))

        parts = self._layout.successors, sums, self._members.truth.mask, now.state
        return jax.vmap(table)(*self._planners(parts))

    def _plans(self, number: Array, memories: Any, counts: Counts) -> tuple[Any, ...]:
        """Return each planner's policy, budget, convergence, validity and new memory."""

        def plan(key: Array, memory: Any, counts: Counts) -> tuple[Any, ...]:
            made, memory = self._learner.plan(random.child(key, number), memory, counts)
            plans.check_form(made, counts.n_states, counts.n_actions, self._length)
            policy = plans.policy_of(made, counts, self._learner._acts_at_random)
            is_valid = plans.is_playable(dataclasses.replace(made, policy=policy), counts)
            return policy, made.budget, jnp.asarray(made.converged), is_valid, memory

        return _each(plan, self._planners(self._members.keys[:, PLANNING]), memories, counts)

    def _begin(self, policies: Array, budgets: Budget, now: Trajectory) -> tuple[Any, Trajectory]:
        both = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (self._agents, *x.shape[1:])), (policies, budgets)
        )
        return jax.vmap(lambda member, *x: self._follower(member).begin(*x))(
            self._members, *both, now
        )

    def start(self) -> State:
        now = jax.vmap(lambda member: self._follower(member).initial())(self._members)
        own, zero = self._own(now), jnp.int32(0)
        labels = jnp.zeros((1, *own.rewards.shape[1:]), jnp.int32)
        budgets = Budget(classes=labels, per_class=labels.reshape(1, -1), per_pair=labels)
        shares = self._sharing != "none"
        first = _Round(
            policies=self._begin(self._blank[None], budgets, now)[0],
            memories=self._memories,
            peers=sharing.Peers(
                *[sharing.first_trust(self._sharing, self._agents, self._types)] * 3
            ),
            heard=own if shares and self._team.period is not None else None,
            told=own.transitions if shares else None,
            next_talk=zero,
            number=zero,
            rounds=zero,
            numbers_sent=floats(0),
            cap_hits=zero,
            status=jnp.where(self._team.is_valid(), self._status, int(Status.INVALID_PARAMETER)),
        )
        return first, _Progress(now, zero, jnp.zeros((self._times.size, 2, self._agents)))

    def _end(self, current: _Round) -> Array:
        return jnp.where(current.status == Status.OK, self._times[-1], 0)

    def is_running(self, state: State) -> Array:
        return state[1].time < self._end(state[0])

    def _stop(self, current: _Round) -> Array:
        return jnp.minimum(self._end(current), current.next_talk)

    def can_step(self, current: _Round, now: _Progress) -> Array:
        def can_step(member: _Member, policy: Any, now: Trajectory) -> Array:
            return self._follower(member).can_step(policy, now, self._stop(current))

        return jax.vmap(can_step)(self._members, current.policies, now.trajectories).all()

    def _talk(self, before: _Round, own: Sums, time: Array) -> tuple[_Round, Sums]:
        """Exchange counts if that is due. Return the new round, and what each agent has heard."""
        chosen, period = before.peers, self._team.period
        assert before.told is not None
        peers = chosen.linked.sum(1)
        sent = sharing.numbers_sent(own.transitions, before.told, peers)
        if self._sharing == "learned":
            key = random.child(random.child(self._key, _TRUSTING), before.number)
            chosen = sharing.choose_peers(key, own, chosen.linked, self._team.risk)
        heard = sharing.from_peers(self._sharing, own, chosen.pooled, self._types)
        after = before._replace(
            peers=chosen,
            told=own.transitions,
            rounds=before.rounds + (peers > 1).any(),
            numbers_sent=before.numbers_sent + sent,
        )
        if period is None:
            return after, heard
        after = after._replace(heard=heard, next_talk=time + jnp.minimum(period, HORIZON - time))
        after = jax.tree.map(lambda x, y: jnp.where(time == before.next_talk, x, y), after, before)
        return after, after.heard

    def replan(self, state: State, idle: Array | None = None) -> State:
        """Talk, pool and plan. An `idle` lane's plans are discarded, so it plans on no data."""
        (current, now), team = state, self._team
        own = pooled = materialize(self._own(now.trajectories))
        if self._sharing != "none":
            current, heard = self._talk(current, own, now.time)
            if self._sharing == "learned":
                key = random.child(random.child(self._key, _ROUNDING), current.number)
                alpha = self._agents if team.alpha is None else team.alpha
                heard = sharing.capped(
                    key, heard, jnp.where(own.visits > 0, alpha * floats(own.visits), 0)
                )
            pooled = own.plus(heard)
        if current.heard is None:
            current = current._replace(next_talk=jnp.int32(HORIZON))
        if idle is not None:
            pooled = jax.tree.map(lambda x: jnp.where(idle, 0, x), pooled)
        counts = self._counts(pooled, now.trajectories)
        policies, budgets, converged, is_valid, memories = self._plans(
            current.number, current.memories, counts
        )
        budgets = self._shares(
            budgets, counts, own, self._planners(current.peers.pooled).sum(1, dtype=jnp.int32)
        )
        policies, trajectories = self._begin(policies, budgets, now.trajectories)
        return current._replace(
            policies=policies,
            memories=memories,
            number=current.number + 1,
            cap_hits=current.cap_hits + (~converged).sum(dtype=jnp.int32),
            status=jnp.where(is_valid.all(), current.status, int(Status.INVALID_PLAN)),
        ), now._replace(trajectories=trajectories)

    def _shares(self, budgets: Budget, pooled: Counts, own: Sums, peers: Array) -> Budget:
        """Return each agent's share of the budget that its learner set on the pooled counts."""
        learner = self._learner

        def divided(budget: Budget, peers: Array) -> Budget:
            return dataclasses.replace(
                budget, per_class=budget.per_class // peers, per_pair=budget.per_pair // peers
            )

        def by_own_counts(budget: Budget, pooled: Counts, transitions: Array) -> Budget:
            alone = dataclasses.replace(pooled, transitions=transitions)
            if isinstance(learner, Planner):
                return doubling(
                    alone, budget.classes, per_pair=learner.grouping.per_pair, growth=learner.growth
                )
            part, whole = (
                partitions.by_label(x.visits, jnp.maximum(budget.classes, 0))
                for x in (alone, pooled)
            )
            per_class, per_pair = (
                _scaled(budget.per_class, part, whole),
                _scaled(budget.per_pair, alone.visits, pooled.visits),
            )
            return dataclasses.replace(budget, per_class=per_class, per_pair=per_pair)

        if self._sharing == "learned":
            return jax.vmap(by_own_counts)(budgets, pooled, own.transitions)
        # Between periodic talks, only an agent's own steps add to what it pools.
        return jax.vmap(divided)(budgets, peers) if self._team.period is None else budgets

    def advance(self, current: _Round, now: _Progress, parallel: bool) -> _Progress:
        """Step together towards the next checkpoint, until any agent must stop."""
        checkpoint = self._times[jnp.minimum(now.checkpoint, self._times.size - 1)]
        stop, members = jnp.minimum(checkpoint, self._stop(current)), self._members

        def until(stop: Array) -> Trajectory:
            def advance(member: _Member, policy: Any, now: Trajectory) -> Trajectory:
                return self._follower(member).advance(policy, now, stop, parallel)

            return _each(advance, members, current.policies, now.trajectories)

        if self._is_stationary and self._width <= rows.NARROW and not parallel:
            samplers = members.sampler._replace(slots=self._width)
            after = lockstep.advance(
                members.keys[:, STEPPING], samplers, current.policies, now.trajectories, stop
            )
        else:  # each goes as far as it can, and then again only as far as the slowest did
            after = until(until(jnp.minimum(stop - now.time, 4 * _BLOCK) + now.time).time.min())

        def recorded() -> Array:
            row = jax.vmap(lambda x, y: jnp.stack(self._recorder(x).measure(y)))(members, after)
            return now.curves.at[now.checkpoint].set(row.T, mode="drop")

        reached = after.time[0] == checkpoint
        return _Progress(
            after, now.checkpoint + reached, lax.cond(reached, recorded, lambda: now.curves)
        )

    def finish(self, state: State) -> Run:
        last, now = state
        regret, pseudo_regret = jnp.where(
            last.status == Status.OK, now.curves.transpose(1, 2, 0), jnp.nan
        )
        return Run(
            times=self._times,
            regret=regret,
            pseudo_regret=pseudo_regret,
            rounds=last.rounds,
            numbers_sent=last.numbers_sent,
            trust=last.peers.trusted,
            types=jnp.arange(self._agents, dtype=jnp.int32) % self._types,
            episodes=last.number,
            cap_hits=last.cap_hits,
            status=last.status,
        )


def _scaled(budget: Array, part: Array, whole: Array) -> Array:
    scaled = jnp.minimum(floats(budget) * (part + 1) / (whole + 1), HORIZON).astype(jnp.int32)
    return jnp.where(part == whole, budget, scaled)


def _each(function: Callable[..., Any], *trees: Any) -> Any:
    """Call a function that has loops for each agent: in turn on a CPU, and at once elsewhere."""
    if len(jax.tree.leaves(trees)[0]) == 1:
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], trees)))
    if not schedule.is_parallel():
        return lax.map(lambda own: function(*own), trees)
    return jax.vmap(function)(*trees)
