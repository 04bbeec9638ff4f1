"""Counts that a learner is given before its first step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, floats
from jaxstruct._mdp import limits
from jaxstruct._mdp.counts import Counts, observed, unit_means, unit_variances
from jaxstruct._mdp.engine import decisions
from jaxstruct._mdp.protocol import Memory, StepLearner
from jaxstruct._mdp.relabel import Relabelling


class Steps(NamedTuple):
    """Logged steps, each with its pair's mean reward, rescaled to [0, 1]."""

    states: Array
    actions: Array
    rewards: Array
    arrivals: Array

    @staticmethod
    def shuffled(counts: Counts, seed: ArrayLike) -> "Steps":
        successors, transitions = np.asarray(counts.successors), np.asarray(counts.transitions)
        checks.within_limit(
            "the number of logged steps for a StepLearner", int(transitions.sum()), limits.ENTRIES
        )
        entries = np.repeat(np.arange(transitions.size), transitions.ravel())
        np.random.default_rng(np.asarray(seed)).shuffle(entries)
        state, action, _ = np.array(np.unravel_index(entries, transitions.shape), np.int32)
        with jax.ensure_compile_time_eval():
            means = np.asarray(unit_means(counts))[state, action]
        return Steps(*jax.device_put((state, action, means, successors.ravel()[entries])))


@jax.jit
def replay(learner: StepLearner, memory: Memory, steps: Steps, available: Array) -> Memory:
    """Show a learner those of the steps whose actions are available."""

    def show(memory: Memory, step: Steps) -> tuple[Memory, None]:
        is_shown = available[step.states, step.actions]
        return lax.cond(
            is_shown, lambda: decisions.observe(learner, memory, *step), lambda: memory
        ), None

    return lax.scan(show, memory, steps)[0]


class Logged(PyTree):
    """The `counts=` of a simulation. For a batch, the counts may have a leading axis of runs."""

    counts: Counts
    steps: Steps | None  # for a `StepLearner`

    def of_run(self, number: Array) -> "Logged":
        if self.counts.successors.ndim == 3:
            return self
        return dataclasses.replace(self, counts=jax.tree.map(lambda x: x[number], self.counts))

    def as_seen(self, available: Array, back: Relabelling | None) -> "Logged":
        """Rescale the rewards to [0, 1], and convert to the run's own numbering.

        The samples of actions that are not `available`, in that numbering, are left out.
        """
        given, steps = self.counts, self.steps
        successors = given.successors
        tables = given.transitions, given.visits * unit_means(given), unit_variances(given)
        if back is not None:
            forth = back.inverse()
            successors = forth.rename(forth.pairs(successors))
            tables = jax.tree.map(forth.pairs, tables)
            steps = steps and steps._replace(
                states=back.states[steps.states],
                actions=jnp.argsort(forth.actions).astype(jnp.int32)[
                    back.states[steps.states], steps.actions
                ],
                arrivals=back.states[steps.arrivals],
            )
        transitions, sums, variances = tables
        transitions = jnp.where(available[..., None], transitions, 0)
        sums, variances = (jnp.where(available, floats(x), 0) for x in (sums, variances))
        counts = observed(successors, transitions, sums, floats([0, 1]), variances)
        return Logged(counts=counts, steps=steps)
