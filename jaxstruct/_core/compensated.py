"""Running sums with twice the usual precision."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Compensated(NamedTuple):
    """The value is `high + low`, where `high` is that value rounded."""

    high: Array
    low: Array

    @staticmethod
    def zeros(size: int | tuple[int, ...]) -> "Compensated":
        return Compensated(jnp.zeros(size), jnp.zeros(size))

    def plus(self, change: Array) -> "Compensated":
        """Add `change`, and keep the rounding error by Knuth's two-sum."""
        change = change + self.low
        high = self.high + change
        absorbed = high - self.high
        return Compensated(high, (self.high - (high - absorbed)) + (change - absorbed))
