"""Bandit policies, which choose the arm to play."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks
from jaxstruct._core.calls import Configurable, constructs
from jaxstruct._core.checks import SIGMA
from jaxstruct._stats import laplace


class Policy(Configurable):
    """The base class of bandit policies. Like `Learner`, a subclass's fields are traced.

    Set the class attribute `shift_invariant` if adding a constant to all rewards would change none
    of its choices. It is then shown means near 0, which keep their digits in float32.
    """

    shift_invariant: ClassVar[bool] = False

    def scores(self, pulls: Array, means: Array, horizon: Array) -> Array:
        """Return a score for each arm, from its plays and mean reward. The highest is played."""
        raise NotImplementedError(
            f"{type(self).__name__} must define scores(pulls, means, horizon)"
        )

    def is_valid(self) -> ArrayLike:
        return True


class UCB(Policy):
    shift_invariant: ClassVar[bool] = True
    delta: Array | None
    sigma: Array

    def scores(self, pulls: Array, means: Array, horizon: Array) -> Array:
        log_risk = (
            2 * jnp.log(checks.floats(horizon)) if self.delta is None else -jnp.log(self.delta)
        )
        bonus = self.sigma * jnp.sqrt(2 * log_risk / laplace.samples(pulls))
        return jnp.where(pulls == 0, jnp.inf, means + bonus)

    def is_valid(self) -> ArrayLike:
        return SIGMA.holds(self.sigma) & (self.delta is None or checks.DELTA.holds(self.delta))


class Uniform(Policy):
    shift_invariant: ClassVar[bool] = True

    def scores(self, pulls: Array, means: Array, horizon: Array) -> Array:
        return -pulls


@constructs(UCB)
def ucb(delta: ArrayLike | None = None, *, sigma: ArrayLike = 1.0) -> Policy:
    """UCB(δ), Algorithm 1 of Asadi (2022): each arm once, then the highest μ̂ + σ √(2 ln(1/δ) / N).

    Args:
        delta: By default 1 / T², the value that its regret bound is for. Traced.
        sigma: The rewards' sub-Gaussian scale; 0.5 is enough for rewards in [0, 1]. Traced.
    """
    risk = None if delta is None else checks.DELTA.scalar(delta)
    return UCB(delta=risk, sigma=SIGMA.scalar(sigma))


@constructs(Uniform)
def uniform_exploration() -> Policy:
    """Algorithm 2 of Asadi (2022): the arms in turn. Judge it by its simple regret."""
    return Uniform()
