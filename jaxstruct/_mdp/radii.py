"""Confidence radii, for rewards in [0, 1]. Equation numbers are those of Asadi (2022).

Arguments broadcast. A count below 1 is taken as 1. A traced δ outside (0, 1) gives NaN.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks
from jaxstruct._mdp.partitions import class_mean, class_total, labels_in_range
from jaxstruct._stats import laplace

DEFAULT_DELTA = 0.05  # of every learner and of clustering


def transition(n: ArrayLike, n_states: int, delta: ArrayLike, events: ArrayLike = 1) -> Array:
    """β of (3.3) at δ / `events`: the L1 error of `n` samples, for all `n` at once.

    β = √(2 (1 + 1/n) ln(√(n + 1) (2^S − 2) / δ) / n), and 0 for a single state.

    >>> round(float(transition(100, 25, 0.05)), 4)
    0.6761
    """
    factor, log_subsets = laplace.l1_terms(checks.whole_number("n_states", n_states, 1, 2**53))
    return laplace.radius(n, factor, log_subsets + laplace.log_risk(delta, events))


def reward(n: ArrayLike, delta: ArrayLike, events: ArrayLike = 1) -> Array:
    """β′ of (3.3) at δ / `events`: √((1 + 1/n) ln(√(n + 1) / δ) / 2n)."""
    return laplace.radius(n, laplace.REWARD_FACTOR, laplace.log_risk(delta, events))


def weighted_transition(
    visits: ArrayLike, classes: ArrayLike, n_states: int, delta: ArrayLike, events: ArrayLike = 1
) -> Array:
    """(3.9) and (3.13): for each pair, the count-weighted mean of β over its class.

    `visits` and `classes` are [S, A], with labels below S·A, or −1 for an unvisited pair. It bounds
    the error of the sorted profile, not of the order. A class with no sample gets β at one sample.
    """
    visits = jnp.asarray(visits)
    classes = checks.numbers("classes", classes)
    checks.expect_shape("classes", classes, visits.shape, "[S, A]")
    labels, valid = labels_in_range(classes, visits.shape, (visits > 0) | (classes != -1))
    widest = transition(1, n_states, delta, events)
    ratio = transition(visits, n_states, delta, events) / jnp.where(widest == 0, 1, widest)
    pooled = class_total(visits, labels)
    mean = jnp.where(pooled > 0, class_mean(ratio, visits, pooled, labels), 1)
    return jnp.where(valid, widest * mean, jnp.nan)


def jaksch_transition(
    n: ArrayLike, time: ArrayLike, n_states: int, n_actions: int, delta: ArrayLike
) -> Array:
    """UCRL2's L1 radius at step `time` (Jaksch et al., 2010): √(14 S ln(2 A t / δ) / n)."""
    log_risk = laplace.log_risk(delta, 2 * n_actions * laplace.samples(time))
    return jnp.sqrt(14 * n_states * log_risk / laplace.samples(n))


def jaksch_reward(
    n: ArrayLike, time: ArrayLike, n_states: int, n_actions: int, delta: ArrayLike
) -> Array:
    """UCRL2's reward radius (Jaksch et al., 2010): √(3.5 ln(2 S A t / δ) / n)."""
    events = 2 * n_states * n_actions * laplace.samples(time)
    return jnp.sqrt(3.5 * laplace.log_risk(delta, events) / laplace.samples(n))
