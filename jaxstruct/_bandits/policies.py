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
        """Score the arms before a step. The highest is played. A subclass must define this.

        Args:
            pulls: [arm] the plays so far. The arms are in a random order, drawn for each run.
            means: [arm] the mean rewards so far; 0 for an arm that was never played.
            horizon: The number of steps in the run.

        Returns:
            [arm] the scores.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define scores(pulls, means, horizon)"
        )

    def is_valid(self) -> ArrayLike:
        """Whether the traced parameters are usable. If not, the run is NaN and flagged."""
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
    r"""UCB(δ): Algorithm 1 of Asadi (2022).

    It plays each arm once. Then it plays the arm whose mean reward $\hat\mu$ in $N$ plays has the
    highest

    $$\hat\mu + \sigma \sqrt{\frac{2 \ln(1 / \delta)}{N}}.$$

    Args:
        delta: By default 1 / T², the value that `theory.ucb_regret_bound` is for. Traced.
        sigma: The rewards' sub-Gaussian scale; 0.5 is enough for rewards in [0, 1]. Traced.
    """
    risk = None if delta is None else checks.DELTA.scalar(delta)
    return UCB(delta=risk, sigma=SIGMA.scalar(sigma))


@constructs(Uniform)
def uniform_exploration() -> Policy:
    """Algorithm 2 of Asadi (2022): the arms in turn. Judge it by its simple regret."""
    return Uniform()
