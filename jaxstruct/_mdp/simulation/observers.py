"""The built-in measures of a run, each a function of its state."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import InputError, floats, static
from jaxstruct._core.offsets import restored
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.engine.decisions import Decision
from jaxstruct._mdp.engine.results import Trace
from jaxstruct._mdp.engine.state import Observer, Setting, State, totals, visits
from jaxstruct._mdp.episode_rule import UNLIMITED
from jaxstruct._mdp.learners.planner import Planner
from jaxstruct._mdp.simulation.certificates import certify
from jaxstruct._mdp.structure.profiles import TRANSITIONS
from jaxstruct._mdp.structure.quality import misclustering
from jaxstruct._runtime.measures import Measures, blank_rows, measured


class Rows(NamedTuple):
    passed: Array  # the number of checkpoints so far
    curves: Array  # [checkpoint, ...] the built-in measures, in one table, which saves kernels
    recorded: dict[str, Array]  # the user's


class AtCheckpoints(Observer[Rows]):
    """Keeps a `row` for each of the `times`."""

    times: Array

    def row(self, state: State) -> tuple[Array, dict[str, Array]]:
        raise NotImplementedError

    def start(self, state: State) -> Rows:
        return Rows(jnp.int32(0), *blank_rows(lambda: self.row(state), self.times.size))

    def next_stop(self, note: Rows) -> Array:
        return self.times.at[note.passed].get(mode="fill", fill_value=UNLIMITED)

    def after_steps(self, note: Rows, state: State) -> Rows:
        is_reached, tables = state.time.min() == self.next_stop(note), (note.curves, note.recorded)
        blank = jax.tree.map(lambda table: jnp.zeros_like(table[0]), tables)
        row = lax.cond(is_reached, lambda: self.row(state), lambda: blank)
        tables = jax.tree.map(lambda x, y: x.at[note.passed].set(y, mode="drop"), tables, row)
        return Rows(note.passed + is_reached, *tables)


class Curves(AtCheckpoints):
    """Keeps the curves of a `Run`, and the user's measures."""

    discount: Array  # that of the truth's discounted gaps
    epsilon: Array  # the discounted gap above which a step is counted
    measures: Measures[State] = static(())

    def built_in(self, state: State) -> dict[str, Array]:
        values = {"regret": state.regret, "pseudo_regret": state.pseudo_regret}
        if (gaps := state.setting.truth.discounted_gaps) is not None:
            gaps = state.setting.masked(gaps)
            values["discounted_gaps"] = (visits(state) * gaps).sum()
            values["large_gaps"] = floats(jnp.where(gaps > self.epsilon, visits(state), 0).sum())
        if isinstance(note := state.progress.notes.get("misclustering"), tuple):
            values["misclustering_ratio"], values["misclustering_bias"] = note
        return values

    def row(self, state: State) -> tuple[Array, dict[str, Array]]:
        return jnp.stack(list(self.built_in(state).values())), measured(self.measures, state)


class Misclustering(Observer[tuple[Array, Array]]):
    """Keeps the mis-clustering ratio and bias of the episode's partition."""

    def start(self, state: State) -> tuple[Array, Array]:
        return floats(0), floats(0)

    def after_plan(
        self, note: tuple[Array, Array], state: State, decision: Decision, counts: Counts
    ) -> tuple[Array, Array]:
        truth, learner = state.setting.truth, state.setting.learner
        by_transitions = isinstance(learner, Planner) and learner.grouping.by == TRANSITIONS
        true = truth.transition_classes if by_transitions else truth.classes
        assert true is not None
        ratio, bias = misclustering(counts, decision.budget.classes, true)
        return ratio, bias


class Coverage(Observer[Array]):
    """Keeps 1 once a confidence set has lacked the true MDP, and 0 until then."""

    needs_set: bool = static(True)  # if not, a learner without one has NaN

    def start(self, state: State) -> Array:
        return floats(jnp.nan if state.progress.classes is None else 0)

    def after_plan(self, note: Array, state: State, decision: Decision, counts: Counts) -> Array:
        if decision.confidence is None:
            if self.needs_set:
                raise InputError("coverage=True needs a learner whose Plan has a confidence set")
            return floats(jnp.nan)
        mdp, sampler = state.setting.truth.mdp, state.setting.sampler
        if sampler.split is not None:  # a ragged set reads the rows in this order
            mdp = dataclasses.replace(
                mdp,
                successors=sampler.successors,
                probabilities=sampler.chances,
                transition_rewards=sampler.paid,
            )
        return jnp.where(decision.confidence.contains(mdp), note, 1)


class Tracing(Observer[Trace]):
    """Keeps a row for each of the first episodes, in the run's own numbering and units."""

    length: int = static(0)
    certificates: bool = static(False)

    def start(self, state: State) -> Trace:
        policy, mdp = state.progress.policy, state.setting.truth.mdp
        if self.certificates and (policy.ndim > 1 or mdp.episode_length is not None):
            raise InputError(
                "certificates=True needs a policy of one action for each state, and no restarts"
            )
        gains = ("gain", "lower", "upper", "certificate") if self.certificates else ("gain",)
        return Trace(
            start=jnp.full(self.length, -1, jnp.int32),
            state=jnp.full(self.length, -1, jnp.int32),
            policy=jnp.full((self.length, *policy.shape), -1, policy.dtype),
            classes=jnp.full((self.length, *mdp.rewards.shape), -1, jnp.int32),
            **dict.fromkeys(gains, floats(jnp.full(self.length, jnp.nan))),
        )

    def after_plan(self, note: Trace, state: State, decision: Decision, counts: Counts) -> Trace:
        truth, now = state.setting.truth, state.progress
        low, high = truth.mdp.reward_range
        gains = {"gain": low + (high - low) * decision.gain}
        if self.certificates:
            lower, upper = certify(decision, truth.mask, (floats(state.time) + 1) ** -0.5)
            gains |= {"lower": low + (high - low) * lower, "upper": low + (high - low) * upper}
            gains["certificate"] = (high - low) * (upper - lower)
        row = Trace(
            start=state.time,
            state=now.trajectory.state.astype(jnp.int32),
            policy=now.policy,
            classes=decision.budget.classes,
            **gains,
        )
        return jax.tree.map(lambda x, y: x.at[now.episodes - 1].set(y, mode="drop"), note, row)


def users_trace(trace: Trace, setting: Setting) -> Trace:
    """Return a trace in the MDP's own numbering and units."""

    def restore(row: Trace) -> Trace:
        state = row.state if setting.back is None else setting.back.rename(row.state)
        gain, lower, upper = restored(setting.offset, (row.gain, row.lower, row.upper))
        return dataclasses.replace(
            row,
            state=jnp.where(row.start < 0, -1, state),
            policy=setting.users_policy(row.policy),
            classes=jnp.where(row.start < 0, -1, setting.users_classes(row.classes)),
            gain=gain,
            lower=lower,
            upper=upper,
        )

    return jax.vmap(restore)(trace)


class Solving(Observer[Array]):
    """Finds when more than one in ten attempts at the largest reward have succeeded, as in bsuite.

    Its note is the next time at which that could be so, or minus the time at which it was.
    """

    attempt_length: int = static(1)
    one_in: int = static(10)

    def start(self, state: State) -> Array:
        return jnp.int32(self.attempt_length)

    def next_stop(self, note: Array) -> Array:
        return jnp.where(note > 0, note, UNLIMITED)

    def after_steps(self, note: Array, state: State) -> Array:
        return lax.cond(state.time == note, lambda: self._test(state), lambda: note)

    def _test(self, state: State) -> Array:
        """Return the next note, on the supposition that every attempt from now will succeed."""
        rewards, seen = state.setting.truth.mdp.rewards, totals(state).visits(state.setting.sampler)
        successes = jnp.where(rewards == rewards.max(), seen, 0).sum(dtype=jnp.int32)
        attempts = state.time // self.attempt_length
        short = attempts - self.one_in * jnp.minimum(successes, attempts // self.one_in + 1)
        wait = (short // (self.one_in - 1) + 1) * self.attempt_length
        return jnp.where(
            short < 0, -state.time, state.time + jnp.minimum(wait, UNLIMITED - state.time)
        )
