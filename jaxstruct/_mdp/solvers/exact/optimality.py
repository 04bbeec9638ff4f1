"""The two optimality equations of a multichain MDP (Puterman, 2014, Section 9.1).

The gain g and the bias h are optimal if no action raises the gain, Σ p (g′ − g) ≤ 0, and no action
that keeps it has a positive advantage, r − g + Σ p (h′ − h) ≤ 0. They belong to a policy if both
are equalities for its actions. Each sum is compared with the size of its own terms. So values that
pass are exact for an MDP whose every number is within a relative 10⁻¹² of the given one, and a
large reward in one place hides no error in another.
"""

from decimal import Decimal
from typing import NamedTuple

import numpy as np

from jaxstruct._mdp.solvers.exact.problem import Problem, Values, rises

RESOLUTION = 2**40  # a sum counts as 0 if it is this many times smaller than its terms


class Equations(NamedTuple):
    """The [N, A] left sides of both equations, and how far from 0 rounding alone may take them."""

    drift: np.ndarray
    drift_slack: np.ndarray
    advantage: np.ndarray
    slack: np.ndarray

    @staticmethod
    def of(problem: Problem, values: Values, floor: float | Decimal) -> "Equations":
        """Where all of a sum's terms are tiny, `floor` times the smallest reward counts as 0."""
        sizes = problem.by_member(abs(problem.rewards))
        least = np.where(sizes > 0, sizes, sizes.max(1, keepdims=True)).min(1)
        least = floor * problem.by_state(least)[:, None]
        gains, biases = (problem.probabilities * rises(x, problem.successors) for x in values)
        gain = values.gain[0][:, None]
        return Equations(
            drift=gains.sum(-1),
            drift_slack=abs(gains).sum(-1) / RESOLUTION + floor * abs(gain) + least,
            advantage=problem.rewards - gain + biases.sum(-1),
            slack=(abs(problem.rewards) + abs(gain) + abs(biases).sum(-1)) / RESOLUTION + least,
        )

    def are_equalities(self, margin: int = 1) -> np.ndarray:
        """Return [N, A] whether both sides are 0, within the slack divided by `margin`."""
        small = margin * abs(self.drift) <= self.drift_slack
        return small & (margin * abs(self.advantage) <= self.slack) & (self.slack < np.inf)

    def keep_gain(self) -> np.ndarray:
        return self.drift >= -self.drift_slack

    def improve(self, policy: np.ndarray) -> np.ndarray:
        """Return the policy with the best action wherever one breaks an equation."""
        raises = self.drift > self.drift_slack
        pays = self.keep_gain() & (self.advantage > self.slack)
        by_gain = np.where(raises, self.drift, 0).argmax(-1)
        by_bias = np.where(pays, self.advantage, 0).argmax(-1)
        return np.where(raises.any(-1), by_gain, np.where(pays.any(-1), by_bias, policy))
