"""The objectives that a `Planner` solves its model for. Each is the memory that it needs."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, floats, static
from jaxstruct._mdp.bellman import Model, restricted
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.solvers.evi import best_actions, evi
from jaxstruct._mdp.structure.pooling import Estimate

_HIGHEST_PRIOR = 0.999  # at 1, the posterior's second shape could be 0


class Solved(NamedTuple):
    policy: Array
    gain: Array
    converged: ArrayLike
    objective: "Endless | Episodic"  # for the next plan


class Endless(PyTree):
    """The average or discounted reward of a run that never restarts, by value iteration."""

    values: Array  # those of the last plan, from which the next starts

    def with_prior(self, estimate: Estimate) -> Estimate:
        return estimate

    def solve(
        self, key: Array, model: Model, counts: Counts, time: Array, cap: ArrayLike
    ) -> Solved:
        tolerance = 1 / jnp.sqrt(time)
        best = evi(
            key, model, self.values, tolerance=tolerance, max_sweeps=cap, available=counts.mask
        )
        return Solved(best.policy, best.gain, best.converged, Endless(values=best.values))


class Episodic(PyTree):
    """The return of `length` steps, by backward induction.

    With `is_capped`, no value may exceed the number of steps left.
    """

    length: int = static(0)
    is_capped: bool = static(False)

    def with_prior(self, estimate: Estimate) -> Estimate:
        """Expect of a new pair the median reward of those seen, if that is above ½.

        In a task with an ending, most steps cost little beside its worst penalty. A prior that is
        uniform on the range makes every untried step look ruinous, and the ending is never found.
        """
        median = jnp.nanmedian(jnp.where(estimate.reward_visits > 0, estimate.rewards, jnp.nan))
        return dataclasses.replace(
            estimate, prior_reward=jnp.clip(jnp.nan_to_num(median), 0.5, _HIGHEST_PRIOR)
        )

    def solve(
        self, key: Array, model: Model, counts: Counts, time: Array, cap: ArrayLike
    ) -> Solved:
        bellman = restricted(model, counts.mask).bellman()

        def earlier(values: Array, steps_left: Array) -> tuple[Array, Array]:
            q = jnp.minimum(bellman(values), steps_left) if self.is_capped else bellman(values)
            return q.max(-1), q

        steps_left = floats(jnp.arange(self.length, 0, -1))
        values, q = lax.scan(earlier, jnp.zeros(counts.n_states), steps_left, reverse=True)
        gain = (values.max() if counts.state is None else values[counts.state]) / self.length
        return Solved(best_actions(key, q), gain, True, self)
