"""The state of a run, and what can be read from it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import PyTree, checks, random, static
from jaxstruct._core.offsets import Offset
from jaxstruct._core.pytree import written_call
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import Counts, observed, shifted_counts
from jaxstruct._mdp.engine.decisions import Decision
from jaxstruct._mdp.engine.sampler import Sampler
from jaxstruct._mdp.engine.trajectory import Totals, Trajectory
from jaxstruct._mdp.engine.truth import GroundTruth
from jaxstruct._mdp.protocol import Learner, Memory
from jaxstruct._mdp.relabel import Relabelling
from jaxstruct._runtime import Status

Note = TypeVar("Note")
Value = TypeVar("Value")


class Observer(PyTree, Generic[Note]):
    """Keeps a note of a run, from its states. The engine knows a measure only as one of these."""

    def start(self, state: "State") -> Note:
        raise NotImplementedError

    def after_plan(self, note: Note, state: "State", decision: Decision, counts: Counts) -> Note:
        """Is called at the start of each episode, with the counts that the learner saw."""
        return note

    def next_stop(self, note: Note) -> Array | None:
        """Return the next time at which `after_steps` must see the state, if there is one."""
        return None

    def after_steps(self, note: Note, state: "State") -> Note:
        """Is called at that time, and at some others."""
        return note


class Setting(PyTree):
    """What is fixed during a run. Its MDP is a centred and perhaps renumbered copy."""

    key: Array  # as two words
    truth: GroundTruth
    learner: Learner
    sampler: Sampler
    offset: Offset | None  # that was taken from the rewards
    back: Relabelling | None  # to the user's numbering
    observers: dict[str, Observer]
    logged: Counts | None = None  # what the learner started from, as it sees that
    limits_pairs: bool = static(True)  # whether steps count down the pairs' budgets

    def masked(self, table: Array) -> Array:
        """Replace the infinite figures of unavailable actions, which no visit ever multiplies."""
        return table if self.truth.mask is None else jnp.where(self.truth.mask, table, 0)

    def users_policy(self, policy: Array) -> Array:
        if self.sampler.draws_actions:
            return jnp.full_like(policy, -1)
        return policy if self.back is None else self.back.policy(policy)

    def users_classes(self, classes: Array) -> Array:
        if self.back is None:
            return partitions.renumber(classes, self.truth.mask)
        return partitions.renumber(*jax.tree.map(self.back.pairs, (classes, self.truth.mask)))


class Progress(NamedTuple):
    """What changes during a run, as plain arrays."""

    trajectory: Trajectory
    # That of the episode. For a step learner it is the next action, since XLA would copy the memory
    # at every step that both read and wrote it.
    policy: Array
    classes: Array | None
    memory: Memory  # see `random.without_keys`
    episodes: Array
    cap_hits: Array
    status: Array
    notes: dict[str, object]  # by observer


def _of_each_run(read: Callable[["State"], Value]) -> Callable[["State"], Value]:
    """Let a property serve a batch of states too, and compile it as one program."""
    compiled = jax.jit(read)

    @functools.wraps(read)
    def of_batch(state: "State") -> Value:
        if state.time.ndim:
            return jax.vmap(of_batch)(state)
        return read(state) if checks.is_traced(state) else compiled(state)

    return of_batch


class State(PyTree):
    """A run that has stopped between two steps: the result of `init` and `advance`.

    It is a pytree of plain arrays, with the MDP and the learner. Its fields are private, and its
    properties are in the MDP's own units and numbering.

    Attributes:
        time: The number of steps taken.
        counts: What the run itself has observed. `counts.state` is the current state.
        policy: That of the episode which took the last step, and −1 before the first step or for a
            plan that always acts uniformly. None for a `StepLearner`.
        classes: [S, A] that episode's partition, numbered by first appearance. None likewise.
        memory: The learner's own.
        regret: time·gain minus the rewards received. In an episodic MDP, the best return from each
            episode's first state takes the place of the gain.
        pseudo_regret: The sum of the Bellman gaps of the actions taken.
        episodes: The number of plans that were made; 0 for a `StepLearner`.
        cap_hits: The number of those that stopped at their cap.
        status: A `Status` value. Unless it is OK the run has stopped, and its regrets are NaN.
    """

    setting: Setting
    progress: Progress
    # For `resume=`: the checkpoints, and the identities of the libraries and of the learner's code.
    checkpoints: tuple[int, ...] = static(())
    made_by: tuple[str, str] | None = static(None)

    @property
    def time(self) -> Array:
        return self.progress.trajectory.time

    @property
    def episodes(self) -> Array:
        return self.progress.episodes

    @property
    def cap_hits(self) -> Array:
        return self.progress.cap_hits

    @property
    def status(self) -> Array:
        return self.progress.status

    @property
    def memory(self) -> Memory:
        return random.with_keys(self.progress.memory)

    @property
    @_of_each_run
    def policy(self) -> Array | None:
        if self.progress.classes is None:
            return None
        return jnp.where(self.episodes > 0, self.setting.users_policy(self.progress.policy), -1)

    @property
    @_of_each_run
    def classes(self) -> Array | None:
        return jax.tree.map(self.setting.users_classes, self.progress.classes)

    @property
    @_of_each_run
    def counts(self) -> Counts:
        setting, mdp, back = self.setting, self.setting.truth.mdp, self.setting.back
        counts = totals(self).counts(setting.sampler, setting.masked(mdp.rewards), mdp.reward_range)
        state, mask = self.progress.trajectory.state.astype(jnp.int32), mdp.available
        if back is not None:
            state, mask = back.rename(state), back.pairs(mask)
            counts = observed(
                back.rename(back.pairs(counts.successors)),
                back.pairs(counts.transitions),
                back.pairs(counts.reward_sums),
                counts.reward_range,
                jax.tree.map(back.pairs, counts.reward_variances),
            )
        return shifted_counts(dataclasses.replace(counts, mask=mask, state=state), setting.offset)

    @property
    @_of_each_run
    def regret(self) -> Array:
        setting, truth, now = self.setting, self.setting.truth, self.progress.trajectory
        rewards, bounds = setting.masked(truth.mdp.rewards), truth.mdp.reward_range
        regret = totals(self).regret(setting.sampler, rewards, bounds, truth.gain)
        if now.stage_visits is not None and truth.relative_values is not None:
            # An episode under way is credited with the best that can still be earned in it.
            starts = now.stage_visits.reshape(truth.gaps.shape)[0].sum(-1)
            stage = now.time % len(truth.gaps)
            regret += (starts * truth.relative_values[0]).sum()
            regret -= jnp.where(stage > 0, truth.relative_values[stage, now.state], 0)
        return jnp.where(self.status == Status.OK, regret, jnp.nan)

    @property
    @_of_each_run
    def pseudo_regret(self) -> Array:
        total = (visits(self) * self.setting.masked(self.setting.truth.gaps)).sum()
        return jnp.where(self.status == Status.OK, total, jnp.nan)

    def __repr__(self) -> str:
        """Show only what needs no program to be compiled."""
        shown = {"time": self.time, "episodes": self.episodes, "status": self.status}
        return written_call("State", {"learner": self.setting.learner} | shown)


def totals(state: State) -> Totals:
    return state.progress.trajectory.totals(state.setting.sampler)


def visits(state: State) -> Array:
    """Return [S, A] the visits in the run's own numbering, or [stage, S, A] if there are stages."""
    by_stage = state.progress.trajectory.stage_visits
    if by_stage is None:
        return totals(state).visits(state.setting.sampler)
    return by_stage.reshape(state.setting.truth.gaps.shape)
