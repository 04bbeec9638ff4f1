"""The state of a bandit run, and the regrets, which are functions of it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxstruct._core import Compensated, PyTree
from jaxstruct._core.offsets import Offset, between, restored
from jaxstruct._stats import laplace


class Totals(NamedTuple):
    """All that changes in a run. Arms are in a random order; rewards are less the offset."""

    time: Array
    pulls: Array
    sums: Compensated

    def means(self) -> Array:
        return self.sums.high / laplace.samples(self.pulls)


class State(PyTree):
    """A run at a checkpoint, as `record` sees it. Only its properties are public."""

    totals: Totals
    levels: Array  # the true means less the offset, in the order of `totals`
    gaps: Array  # likewise
    places: Array  # each arm's place in that order
    offset: Offset | None

    _printed = ("time", "pulls")

    @property
    def time(self) -> Array:
        """The number of steps taken."""
        return self.totals.time

    @property
    def pulls(self) -> Array:
        """[arm] the plays so far."""
        return self.totals.pulls[self.places]

    @property
    def reward_sums(self) -> Array:
        """[arm] the total rewards so far."""
        return (self.totals.sums.high + self.totals.pulls * between(None, self.offset))[self.places]

    @property
    def estimates(self) -> Array:
        """[arm] the mean rewards so far; NaN for an arm that was never played."""
        means = restored(self.offset, self.totals.means())
        return jnp.where(self.totals.pulls > 0, means, jnp.nan)[self.places]

    @property
    def pseudo_regret(self) -> Array:
        """The sum of the gaps of the arms played."""
        return (self.totals.pulls * self.gaps).sum()

    @property
    def regret(self) -> Array:
        """The time multiplied by the best mean, minus the rewards received."""
        _, pulls, sums = self.totals
        return self.pseudo_regret - (sums.high - pulls * self.levels + sums.low).sum()

    @property
    def simple_regret(self) -> Array:
        """The gap of the played arm with the best mean reward so far."""
        return self.gaps[jnp.where(self.totals.pulls > 0, self.totals.means(), -jnp.inf).argmax()]
