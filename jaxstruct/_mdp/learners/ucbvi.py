"""UCBVI, for episodic MDPs."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, floats, rows, static
from jaxstruct._core.calls import constructs
from jaxstruct._mdp.learners.grouping import NoPooling
from jaxstruct._mdp.learners.objectives import Episodic
from jaxstruct._mdp.learners.planner import Planner, PlannerMemory, planner_fields
from jaxstruct._mdp.protocol import Briefing
from jaxstruct._mdp.radii import DEFAULT_DELTA
from jaxstruct._mdp.structure.pooling import Estimate
from jaxstruct._mdp.structure.profiles import BOTH
from jaxstruct._stats import laplace


class BonusMDP(PyTree):
    """An empirical MDP that pays a `bonus`, and `spread` times the next value's deviation."""

    successors: Array
    probabilities: Array
    rewards: Array
    bonus: Array
    spread: Array | None

    def bellman(self) -> Callable[[Array], Array]:
        def backup(values: Array) -> Array:
            ahead = rows.take(values, self.successors)
            mean = rows.total(self.probabilities * ahead)
            if self.spread is None:
                return self.rewards + self.bonus + mean
            variance = rows.total(self.probabilities * (ahead - mean[..., None]) ** 2)
            return self.rewards + self.bonus + mean + self.spread * jnp.sqrt(variance)

        return backup


class Ucbvi(Planner):
    delta: Array
    radius_scale: Array
    bernstein: bool = static(False)

    is_randomized: ClassVar[bool] = False

    def init(self, key: Array, briefing: Briefing) -> PlannerMemory:
        if (length := briefing.episode_length) is None:
            raise checks.InputError(
                "ucbvi needs episodes: use episodic(mdp, length), or --episode-length"
            )
        return (
            super().init(key, briefing)._replace(objective=Episodic(length=length, is_capped=True))
        )

    def is_valid(self) -> ArrayLike:
        own = checks.DELTA.holds(self.delta) & checks.RADIUS_SCALE.holds(self.radius_scale)
        return own & super().is_valid()

    def init_model(self, key: Array, briefing: Briefing) -> Array:
        return floats(briefing.episode_length)

    def model(self, key: Array, estimate: Estimate, fixed: Array, time: Array) -> BonusMDP:
        length, n, pairs = fixed, laplace.samples(estimate.visits), floats(estimate.n_classes)
        level = laplace.log_risk(self.delta, 5 * pairs * time)
        bonus, spread = 7 * length * level / jnp.sqrt(n), None
        rewarded = laplace.samples(estimate.reward_visits)
        reward_bonus = 0 if self.known_rewards else jnp.sqrt(level / (2 * rewarded))
        if self.bernstein:
            arrivals = laplace.samples(rows.total(estimate.own_visits))
            errors = jnp.minimum(1e4 * length**3 * len(n) * pairs * level**2 / arrivals, length**2)
            error = rows.total(estimate.probabilities * rows.take(errors, estimate.successors))
            bonus = 14 * length * level / (3 * n) + jnp.sqrt(8 * error / n)
            spread = self.radius_scale * jnp.sqrt(8 * level / n)
        if self.bernstein or estimate.by != BOTH:  # otherwise Hoeffding's bonus covers it
            bonus += reward_bonus
        return BonusMDP(
            successors=estimate.successors,
            probabilities=estimate.probabilities,
            rewards=estimate.rewards,
            bonus=jnp.where(estimate.reward_visits > 0, self.radius_scale * bonus, length),
            spread=spread,
        )


@constructs(Ucbvi, grouping=NoPooling)
def ucbvi(
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    bernstein: bool = False,
    radius_scale: ArrayLike = 1.0,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    discount: ArrayLike = 1.0,
) -> Planner:
    """UCBVI (Azar, Osband and Munos, 2017): backward induction with a bonus on each pair.

    With episodes of H steps and L = ln(5 S A t / δ), Hoeffding's bonus is 7 H L / √n. Values are
    capped at the steps left. The printed constants are so large that it explores for very long, so
    try a `radius_scale` of 0.001. The other arguments are those of `ucrl2_l`.

    Args:
        bernstein: Use the paper's second bonus, from the variance of the next value.
    """
    return Ucbvi(
        delta=checks.DELTA.scalar(delta),
        radius_scale=checks.RADIUS_SCALE.scalar(radius_scale),
        bernstein=bool(bernstein),
        **planner_fields(known_rewards, growth, 1, discount),
    )
