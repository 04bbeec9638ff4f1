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
    r"""UCBVI (Azar, Osband and Munos, 2017): backward induction with a bonus on each pair.

    With episodes of $H$ steps and $L = \ln(5 S A t / \delta)$, a pair with $n$ samples gets
    Hoeffding's bonus, $7 H L / \sqrt n$. Bernstein's is

    $$\sqrt{\frac{8 L v}{n}} + \frac{14 H L}{3 n} + \sqrt{\frac{8}{n} \sum_x \hat p(x)
    \min\Big(\frac{10^4 H^3 S^2 A L^2}{N(x)}, H^2\Big)},$$

    where $v$ is the variance of the next value, and $N(x)$ counts the visits of a state. To that we
    add $\sqrt{L / 2 n}$ unless the rewards are known. Values are capped at the steps left.

    The paper has the horizon in $L$, and plans before every episode. A learner is not told the
    horizon, so $t$ is the current step. Planning is the main cost, so ours waits for `growth`.

    Args:
        delta: The risk δ, in (0, 1).
        bernstein: Use Bernstein's bonus in place of Hoeffding's.
        radius_scale: Multiplies the bonus. The printed constants are so large that it explores for
            very long, so try 0.001.
        known_rewards: Tell the learner the mean rewards.
        growth: An episode ends once a count has grown by this share; 1 is doubling.
        discount: Multiplies the next state's value in planning.

    Returns:
        A learner that is told nothing, and runs only on an MDP from `episodic`.
    """
    return Ucbvi(
        delta=checks.DELTA.scalar(delta),
        radius_scale=checks.RADIUS_SCALE.scalar(radius_scale),
        bernstein=bool(bernstein),
        **planner_fields(known_rewards, growth, 1, discount),
    )
