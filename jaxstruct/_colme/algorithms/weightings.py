"""Weightings, which say how much each peer's mean counts (Section 4.4.2 of Asadi, 2022).

A weighting maps the `View` to non-negative [peer, agent] scores. `weights` and `estimate` drop
the peers that are outside the class or were never queried, and normalise the rest.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._colme.view import EXPONENT, View, gaps
from jaxstruct._core import checks, floats
from jaxstruct._core.fusion import fold_rows
from jaxstruct._runtime.lanes import not_differentiable

Weighting = Callable[[View], Array]
_JUMPS = (
    "aggressive weights jump at their threshold, which autodiff would miss; relax it with "
    "collaborative(temperature=...), or use jaxstruct.expected"
)


@checks.typed
def simple_weighting(view: View) -> Array:
    """Return `[peer, agent]` scores that weigh each peer of the `view` by its count n."""
    return view.counts


def _overlap(view: View) -> tuple[Array, Array]:
    """The lengths of two intervals' intersection, negative if they are apart, and union."""
    own = _finite_radius(view)
    both = own + view.radii
    shared = _least(2 * _least(own, view.radii), both - gaps(view))
    return shared, 2 * both - shared


def _finite_radius(view: View) -> Array:
    return jnp.where(view.own_radius < jnp.inf, view.own_radius, 0)  # 0 with no sample, not NaN


def _overlap_ratio(view: View, counts_if: Array | None = None) -> Array:
    """The intersection over the union; 0 if there is no intersection, or unless `counts_if`."""
    shared, union = _overlap(view)
    mask = shared > 0 if counts_if is None else counts_if
    return jnp.where(mask, shared / jnp.where(mask, union, 1), 0)


@checks.typed
def overlap_power(view: View, alpha: ArrayLike) -> Array:
    """Return the `[peer, agent]` table of (I / U) to the power `alpha`, for a `view`.

    I and U are as in `soft_weighting`. Times `simple_weighting`, α = 0 gives that weighting and
    α = 1 the soft one.
    """
    ratio, alpha = _overlap_ratio(view), EXPONENT.or_nan(alpha)
    return jnp.where(
        ratio > 0, jnp.exp(alpha * jnp.log(jnp.where(ratio > 0, ratio, 1))), alpha == 0
    )


@checks.typed
def soft_weighting(view: View) -> Array:
    """Return the `[peer, agent]` scores n I / U of a `view`.

    n is the peer's count. I and U are the lengths of the intersection and the union of its
    confidence interval and the agent's own.
    """
    return view.counts * _overlap_ratio(view)


@checks.typed
def aggressive_weighting(view: View) -> Array:
    """As `soft_weighting`, but 0 unless the intersection is longer than the smaller radius.

    It can be differentiated only if the `view` has a temperature, which makes that test a sigmoid.
    """
    shared, smaller = _overlap(view)[0], _least(_finite_radius(view), view.radii)
    if view.temperature is None:
        decisive = not_differentiable(lambda x, y: floats(x > y), _JUMPS)(shared, smaller)
        return view.counts * _overlap_ratio(view, decisive > 0)
    return jax.nn.sigmoid((shared - smaller) / view.temperature) * soft_weighting(view)


@checks.typed
def class_uniform_weighting(view: View) -> Array:
    """Score each peer of the `view` 1, as η-ColME needs in order to estimate a class's mean."""
    return jnp.ones_like(view.counts)


def _scores(view: View, members: Array, weighting: Weighting) -> Array:
    """Return the scores of the class's members. `members` is a mask, or degrees of membership."""
    scores = floats(weighting(view))
    if weighting not in (simple_weighting, soft_weighting, aggressive_weighting):
        scores = jnp.where(view.counts > 0, scores, 0)  # those three are multiples of the counts
    return jnp.where(members, scores, 0) if members.dtype == bool else members * scores


@checks.typed
def weights(view: View, members: Array, weighting: Weighting) -> Array:
    """Return `[peer, agent]` weights that sum to 1 for each agent.

    Peers outside the class, and those never heard from, get 0. With no positive score, an agent
    relies on itself.

    Args:
        view: The agents' memories.
        members: `[peer, agent]` a mask of each agent's class, or degrees of membership.
        weighting: `weighting(view)` returns non-negative `[peer, agent]` scores.
    """
    scores = _scores(view, members, weighting)
    total = scores.sum(0)
    return jnp.where(total == 0, jnp.eye(total.size), scores / jnp.where(total == 0, 1, total))


@checks.typed
def estimate(view: View, members: Array, weighting: Weighting) -> Array:
    """Return the `[agent]` or `[agent, d]` estimates: the peers' means, averaged under `weights`.

    `view`, `members` and `weighting` are the arguments of `weights`.
    """
    scores = _scores(view, members, weighting)
    if view.means.ndim > 2:
        total, pulls = scores.sum(0), (scores * (view.means - view.own_mean)).sum(1)
        return view.own_mean[:, 0] + pulls / jnp.where(total == 0, 1, total)
    # The result is a correction to the agent's own mean, so that rounding is relative to the gaps.
    # XLA:CPU makes one pass over the tables for each sum; as one complex sum, the two share it.
    sums = fold_rows(jnp.add, lax.complex(scores, scores * (view.means - view.own_mean)))
    return view.own_mean + sums.imag / jnp.where(sums.real == 0, 1, sums.real)


@jax.custom_jvp
def _least(first: Array, second: Array) -> Array:
    """As `jnp.minimum`, in one instruction where that takes three to pass on either's NaN."""
    return jnp.where(first < second, first, second)


_least.defjvp(lambda primals, tangents: jax.jvp(jnp.minimum, primals, tangents))
