"""Starts a run, and advances it."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import floats, random, schedule
from jaxstruct._core.offsets import restored
from jaxstruct._core.rows import at
from jaxstruct._mdp.counts import Counts, has_range
from jaxstruct._mdp.engine import blocks, decisions, policy_tables, single_steps
from jaxstruct._mdp.engine.decisions import (
    BRIEFING,
    DRAWING,
    INIT,
    PLANNING,
    RELABELLING,
    STEPPING,
    Decision,
)
from jaxstruct._mdp.engine.logged import Logged, Steps, replay
from jaxstruct._mdp.engine.loop import run_until
from jaxstruct._mdp.engine.policy_tables import PolicyTable
from jaxstruct._mdp.engine.sampler import Sampler
from jaxstruct._mdp.engine.single_steps import Chance, Environment, Walk
from jaxstruct._mdp.engine.state import Observer, Progress, Setting, State
from jaxstruct._mdp.engine.trajectory import Trajectory
from jaxstruct._mdp.engine.truth import DrawnMDPs, GroundTruth, make_briefing, relabelled
from jaxstruct._mdp.episode_rule import UNLIMITED
from jaxstruct._mdp.model import centred, offset_of, unit_rewards
from jaxstruct._mdp.protocol import Learner, Memory, StepLearner
from jaxstruct._mdp.ragged import offer_ragged
from jaxstruct._mdp.relabel import Relabelling
from jaxstruct._runtime import Status

Decide = Callable[[Setting, Array, Array, Memory, Trajectory], tuple[Decision, Memory, Counts]]


def decider() -> Decide:
    """Return a function that plans from a trajectory, and traces the learner's `plan` only once.

    `start` needs the form of a plan, and `advance` the plan itself.
    """

    def decide(
        setting: Setting, key: Array, number: Array, memory: Memory, seen: Trajectory
    ) -> tuple[Decision, Memory, Counts]:
        truth, sampler, totals = setting.truth, setting.sampler, seen.totals(setting.sampler)
        counts = totals.counts(sampler, unit_rewards(truth.mdp), floats([0, 1]))
        counts = counts if setting.logged is None else setting.logged + counts
        counts = dataclasses.replace(counts, mask=truth.mask, state=seen.state.astype(jnp.int32))
        if sampler.split is not None and setting.logged is None:
            offer_ragged(counts, totals.ragged(sampler, sampler.split, counts))
        decision, memory = decisions.decide(
            setting.learner, key, number, random.with_keys(memory), counts, truth.mdp.episode_length
        )
        return decision, random.without_keys(memory), counts

    traced_once = jax.jit(decide)
    return lambda setting, *rest: traced_once(
        dataclasses.replace(setting, observers={}, limits_pairs=True), *rest
    )


def start(
    key: Array,
    truth: GroundTruth | DrawnMDPs,
    learner: Learner,
    relabel: bool,
    observers: dict[str, Observer],
    decide: Decide,
    logged: Logged | None = None,
) -> State:
    """Return the state of a run before its first step."""
    setting = make_setting(key, truth, learner, relabel)
    keys = random.children(key, 4)
    if logged is not None:
        setting, logged = _with_logged(setting, logged)
    progress = first_progress(setting, keys, None if logged is None else logged.steps)
    if not isinstance(learner, StepLearner):
        arguments = keys[PLANNING], progress.episodes, progress.memory, progress.trajectory
        form, memory, _ = jax.eval_shape(decide, setting, *arguments)
        setting, progress = ready_for(form, memory, setting, progress)
        if form.is_always_uniform and setting.truth.mdp.episode_length is None:
            sampler = setting.sampler.drawing_actions(setting.truth.mdp.available)
            setting = dataclasses.replace(setting, sampler=sampler)
            progress = progress._replace(policy=jnp.zeros(len(form.policy), jnp.int32))
    setting = dataclasses.replace(setting, observers=observers)
    for name, observer in observers.items():
        note = observer.start(State(setting=setting, progress=progress))
        progress = progress._replace(notes=progress.notes | {name: note})
    return State(setting=setting, progress=progress)


def advance(state: State, until: Array, decide: Decide, is_fresh: bool = False) -> State:
    """Return the state at time `until`. `is_fresh` says that every run of a batch is at time 0."""
    progress = run_until(Runner(state.setting, decide, is_fresh), state.progress, until)
    return dataclasses.replace(state, progress=progress)


def make_setting(
    key: Array, truth: GroundTruth | DrawnMDPs, learner: Learner, relabel: bool
) -> Setting:
    if isinstance(truth, DrawnMDPs):
        truth = truth.truth(random.child(key, DRAWING))
    offset, back = offset_of(truth.mdp), None
    truth = dataclasses.replace(
        truth, mdp=dataclasses.replace(centred(truth.mdp), with_endings=None)
    )
    if relabel:
        forth = Relabelling.draw(random.child(key, RELABELLING), *truth.mdp.rewards.shape)
        truth, back = relabelled(truth, forth), forth.inverse()
    return Setting(
        key=jax.random.key_data(key),
        truth=truth,
        learner=learner,
        sampler=Sampler.of(truth.mdp, truth.levels, truth.row_sizes),
        offset=offset,
        back=back,
        observers={},
    )


def _with_logged(setting: Setting, given: Logged) -> tuple[Setting, Logged]:
    truth = setting.truth
    is_valid = has_range(given.counts, restored(setting.offset, truth.mdp.reward_range))
    is_valid &= ~jnp.isnan(given.counts.reward_sums).any()
    status = jnp.where(is_valid, truth.status, int(Status.INVALID_COUNTS))
    logged = given.as_seen(truth.mdp.available, setting.back)
    truth = dataclasses.replace(truth, status=status)
    return dataclasses.replace(setting, truth=truth, logged=logged.counts), logged


def first_progress(setting: Setting, keys: Array, steps: Steps | None = None) -> Progress:
    """Brief the learner. One that plans has no policy yet: see `ready_for`."""
    truth, learner, zero = setting.truth, setting.learner, jnp.int32(0)
    environment = Environment(keys[STEPPING], truth.mdp, setting.sampler)
    trajectory, action = environment.initial(), zero
    memory = learner.init(keys[INIT], make_briefing(keys[BRIEFING], truth, learner))
    if isinstance(learner, StepLearner):
        memory = decisions.with_fixed_types(memory)
        if steps is not None:
            memory = replay(learner, memory, steps, truth.mdp.available)
        words = environment.chances(jnp.int32(-1), 1).of_step(zero).choice
        action = decisions.act(learner, words, memory, trajectory.state)
    status = jnp.where(learner.is_valid(), truth.status, int(Status.INVALID_PARAMETER))
    return Progress(trajectory, action, None, random.without_keys(memory), zero, zero, status, {})


def ready_for(
    form: Decision, memory: Memory, setting: Setting, progress: Progress
) -> tuple[Setting, Progress]:
    """Make room for decisions of this form, and for a memory of the types that `plan` returns."""
    if jax.tree.flatten(memory)[1:] == jax.tree.flatten(progress.memory)[1:]:
        memory = jax.tree.map(
            lambda x, y: jnp.asarray(x, y.dtype) if jax.typeof(x).weak_type else x,
            progress.memory,
            memory,
        )
        progress = progress._replace(memory=memory)
    # The first policy is never played, but it must use some budget, so that its episode is over.
    policy = jnp.full(form.policy.shape, form.policy.dtype.kind == "f", form.policy.dtype)
    classes = jnp.zeros(form.budget.classes.shape, jnp.int32)
    setting = dataclasses.replace(setting, limits_pairs=form.limits_pairs)
    return setting, progress._replace(policy=policy, classes=classes)


def begin_episode(setting: Setting, now: Progress, decision: Decision, memory: Memory) -> Progress:
    return now._replace(
        trajectory=now.trajectory.with_budget(setting.sampler, decision.budget),
        policy=now.policy if setting.sampler.draws_actions else decision.policy,
        classes=decision.budget.classes,
        memory=memory,
        episodes=now.episodes + 1,
        cap_hits=now.cap_hits + ~decision.converged,
        status=jnp.where(decision.is_playable, now.status, int(Status.INVALID_PLAN)),
    )


def is_episode_over(setting: Setting, now: Progress) -> Array:
    assert now.classes is not None
    length = setting.truth.mdp.episode_length
    return now.trajectory.is_episode_over(setting.sampler, now.policy, now.classes, length)


def follow(
    key: Array, setting: Setting, episode: Progress, block: int
) -> Callable[[Trajectory, Array], Trajectory]:
    """Return a function that plays an episode's policy towards a time.

    The form of the step loop is chosen here. All forms take the same steps.
    """
    mdp, policy, classes = setting.truth.mdp, episode.policy, episode.classes
    assert classes is not None

    def take_steps(sampler: Sampler, now: Trajectory, stop: Array) -> Trajectory:
        table = PolicyTable.of(sampler, policy, classes, setting.limits_pairs)
        return policy_tables.take_steps(key, sampler, table, now, stop)

    if mdp.episode_length is not None or policy.ndim > 1:
        environment = Environment(key, mdp, setting.sampler)
        return single_steps.follow(environment, policy, classes, setting.limits_pairs)
    if schedule.is_parallel():
        sampler = setting.sampler.unranked()
        table = PolicyTable.of(sampler, policy, classes, setting.limits_pairs)
        return functools.partial(blocks.take_steps, key, sampler, table, block=block)
    return lambda now, stop: setting.sampler.in_fastest_form(lambda x: take_steps(x, now, stop))


class Runner:
    """One learner's run, as the loop over episodes needs it."""

    def __init__(self, setting: Setting, decide: Decide, is_fresh: bool) -> None:
        self._setting, self._decide, self._is_fresh = setting, decide, is_fresh
        self._keys = list(random.children(random.from_words(setting.key), 2))
        self.plans = not isinstance(setting.learner, StepLearner)

    def is_running(self, now: Progress, until: Array) -> Array:
        return (now.trajectory.time < until) & (now.status == Status.OK)

    def is_episode_over(self, now: Progress) -> Array:
        return is_episode_over(self._setting, now)

    def plan(self, now: Progress, is_idle: Array | None) -> Progress:
        setting, seen = self._setting, now.trajectory
        if is_idle is not None:
            seen = seen._replace(counters=jnp.where(is_idle, 0, seen.counters))
        decision, memory, counts = self._decide(
            setting, self._keys[PLANNING], now.episodes, now.memory, seen
        )
        now = begin_episode(setting, now, decision, memory)
        state = State(setting=setting, progress=now)
        notes = {
            name: observer.after_plan(now.notes[name], state, decision, counts)
            for name, observer in setting.observers.items()
        }
        return now._replace(notes=notes)

    def follow(self, episode: Progress, until: Array) -> Callable[[Progress], Progress]:
        setting, observers = self._setting, self._setting.observers.items()
        if self.plans:
            block = blocks.block_length(setting.truth.mdp.n_states)
            play = follow(self._keys[STEPPING], setting, episode, block)

        def take_steps(now: Progress) -> Progress:
            stops = [observer.next_stop(now.notes[name]) for name, observer in observers]
            stop = functools.reduce(jnp.minimum, [x for x in stops if x is not None], until)
            is_running = self.is_running(now, until)
            if not isinstance(setting.learner, StepLearner):
                now = now._replace(trajectory=play(now.trajectory, jnp.where(is_running, stop, 0)))
            elif self._is_fresh or not schedule.is_parallel():
                now = self._learn(setting.learner, now, stop)
            else:  # all runs take the same number of steps, so those that have ended are put back
                after = self._learn(setting.learner, now, jnp.where(is_running, stop, UNLIMITED))
                now = schedule.where(is_running, after, now)
            state = State(setting=setting, progress=now)
            notes = {name: x.after_steps(now.notes[name], state) for name, x in observers}
            return now._replace(notes=notes)

        return take_steps

    def _learn(self, learner: StepLearner, start: Progress, stop: Array) -> Progress:
        """Let a learner act and observe at every step."""
        truth = self._setting.truth
        environment = Environment(self._keys[STEPPING], truth.mdp, self._setting.sampler)
        actions, mask = truth.mdp.n_actions, jax.tree.map(jnp.ravel, truth.mask)
        Own = tuple[Memory, Array, Array]  # with the next action, and whether all were available

        def step(now: Walk[Own], chance: Chance, _: Array | int) -> Walk[Own]:
            memory, action, is_valid = now.own
            state = now.trajectory.state.astype(jnp.int32)
            is_valid &= (action >= 0) & (action < actions)  # if not, the indices are clamped
            if mask is not None:
                is_valid &= at(mask, state * actions + action)
            after, reward, arrival = environment.step(now.trajectory, action, chance)
            arrival = arrival.astype(jnp.int32)
            memory = decisions.observe(learner, memory, state, action, reward, arrival)
            action = decisions.act(learner, chance.choice, memory, after.state)
            return Walk(after, (memory, action, is_valid))

        own = random.with_keys(start.memory), start.policy, jnp.bool_(True)
        after, (memory, action, is_valid) = environment.walk(
            step, Walk(start.trajectory, own), stop
        )
        return start._replace(
            trajectory=after,
            policy=action,
            memory=random.without_keys(memory),
            status=jnp.where(
                is_valid | (start.status != Status.OK), start.status, int(Status.INVALID_PLAN)
            ),
        )
