"""Kullback-Leibler confidence sets."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import rel_entr

from jaxstruct._core import floats, materialize, rows
from jaxstruct._mdp.learners.l1_sets import L1Set, holds_rewards, optimistic_rewards
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.structure.pooling import Estimate
from jaxstruct._mdp.structure.profiles import TOLERANCE
from jaxstruct._stats import laplace

# ln x is searched over a range of 32, from −18 up, to within 1/256. The error in the maximum is
# then below 2e-8 of the largest loss at the low end, and of second order inside.
_LOWEST, _RANGE, _HALVINGS = -18.0, 32.0, 12


class KLSet(L1Set):
    """The MDPs whose rows q have KL(centre, q) ≤ `radius`. The fields are as in `L1Set`."""

    def bellman(self) -> Callable[[Array], Array]:
        """The map from [S] values to the [S, A] largest r + q·values over the set.

        With d the successors' losses against the best state, the largest −q·d is the least of
        x − exp(p·ln(x + d) − radius) over x ≥ 0: the dual of the root search of Filippi et al.
        (2010). Every x gives an upper bound, so an inexact root keeps the plan optimistic.
        """
        reward = optimistic_rewards(self)
        successors, mass, radius = materialize(
            (self.successors.T, self.probabilities.T, self.radius.T)
        )

        def mean(x: Array) -> Array:
            return rows.total(mass * x, axis=0)

        def backup(values: Array) -> Array:
            loss = jnp.where(mass > 0, values.max() - rows.take(values, successors), 0)
            unit = lax.stop_gradient(jnp.maximum(rows.largest(loss.T).T, 1e-20))
            loss, unit = materialize((loss / unit, unit))
            fixed, limit = lax.stop_gradient((loss, radius))

            def halve(step: Array, log_x: Array) -> Array:
                ratio = fixed * jnp.exp(-log_x)
                kept, lost = mean(1 / (1 + ratio)), mean(ratio / (1 + ratio))
                log_kept = jnp.where(lost < 0.5, jnp.log1p(-lost), jnp.log(kept))
                too_far = mean(jnp.log1p(ratio)) + log_kept > limit
                return log_x + jnp.where(too_far, _RANGE, -_RANGE) * jnp.exp2(-2 - floats(step))

            middle = jnp.full_like(unit, _LOWEST + _RANGE / 2)
            x = jnp.exp(lax.stop_gradient(lax.fori_loop(0, _HALVINGS, halve, middle)))
            drop = unit * x * jnp.expm1(mean(jnp.log1p(loss / x)) - radius)
            return reward + values.max() - jnp.maximum(drop, 0).T

        return backup

    def contains(self, mdp: MDP) -> Array:
        true = rows.lookup(mdp.successors, mdp.probabilities, self.successors)
        divergence = rows.total(rel_entr(self.probabilities, true))
        return (divergence <= self.radius + TOLERANCE).all() & holds_rewards(self, mdp)


def kl_set(estimate: Estimate, time: Array, delta: Array, scale: Array) -> KLSet:
    states, n = len(estimate.visits), laplace.samples(estimate.visits)
    clock = jnp.log(jnp.maximum(time, 2))
    b = laplace.log_risk(delta, 2 * jnp.e * states * estimate.n_classes * clock)
    d = b + 1 / clock
    reward_risk = laplace.log_risk(delta, 4 * estimate.n_rewards * clock)
    reward_radius = jnp.sqrt(reward_risk / (1.99 * laplace.samples(estimate.reward_visits)))
    return KLSet(
        successors=estimate.successors,
        probabilities=estimate.probabilities,
        radius=scale * states * (b + (1 + 1 / d) * jnp.log(d)) / n,
        rewards=estimate.rewards,
        reward_radius=jnp.where(estimate.reward_visits == 0, 1, scale * reward_radius),
    )
