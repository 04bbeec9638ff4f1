"""Extended value iteration."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, random, rows
from jaxstruct._core.checks import expect_shape, floats
from jaxstruct._core.fusion import largest_of_each
from jaxstruct._mdp.protocol import ConfidenceSet
from jaxstruct._mdp.solvers import implicit

MAX_SWEEPS = 10_000
# For problems that may never settle: a drawn MDP can be all but multichain, and an adaptive support
# can change at every sweep.
FEW_SWEEPS = 1_000


class OptimisticSolution(PyTree):
    """The result of `evi`.

    Attributes:
        policy: [S] actions.
        gain: The best gain in the set, within half the tolerance.
        values: [S] relative values, to start the next call from.
        sweeps: The number of sweeps made.
        converged: False if the cap was reached first, or the set holds NaN.
    """

    policy: Array
    gain: Array
    values: Array
    sweeps: Array
    converged: Array


class _Sweep(NamedTuple):
    values: Array  # the largest is 0
    q: Array  # [A, S], the layout that vectorises
    gain: Array
    excess: Array  # of the update's span over the tolerance
    sweeps: Array


def evi(
    key: Array,
    confidence: ConfidenceSet,
    values: ArrayLike,
    *,
    tolerance: ArrayLike,
    max_sweeps: ArrayLike = MAX_SWEEPS,
) -> OptimisticSolution:
    """Find the policy of highest gain over a set of MDPs (Jaksch et al., 2010).

    The gain is differentiated at the fixed point, so its derivative in the set, and through that in
    δ, is as exact as the tolerance allows. The derivative of the values is NaN.

    Args:
        key: Breaks ties between actions whose values agree to within rounding, or 1e-9.
        confidence: An `L1Set`, or any pytree with its `bellman` method.
        values: [S] the values to start from: zeros, or those of the last call.
        tolerance: Stop once the span of an update is below this, or below what rounding allows.
    """
    return _evi(
        random.as_key(key), confidence, floats(values), floats(tolerance), jnp.asarray(max_sweeps)
    )


@jax.custom_jvp
def _evi(
    key: Array, confidence: ConfidenceSet, values: Array, tolerance: Array, max_sweeps: Array
) -> OptimisticSolution:
    rounding = 4 * float(jnp.finfo(values.dtype).eps)
    bellman = confidence.bellman()

    def sweep(state: _Sweep) -> _Sweep:
        values = state.values
        q = bellman(values).T
        updated = rows.largest(q.T)
        change = updated - values
        top, depth, most, least = largest_of_each(updated, -values, change, -change)
        excess = most + least - jnp.maximum(tolerance, rounding * depth)
        return _Sweep(updated - top, q, (most - least) / 2, floats(excess), state.sweeps + 1)

    first = jax.eval_shape(bellman, values)
    expect_shape("the result of bellman()", first, (len(values), None), "[S, A], with S values")
    q = jnp.zeros(first.shape[::-1], values.dtype)
    last = lax.while_loop(
        lambda state: (state.excess >= 0) & (state.sweeps < jnp.maximum(max_sweeps, 1)),
        sweep,
        _Sweep(values - values.max(), q, floats(0), floats(0), jnp.int32(0)),
    )
    q = last.q.T
    best = rows.largest(q)[:, None]
    tied = q >= best - jnp.maximum(1e-9, rounding * (1 + abs(best)))
    noise = random.table_bits(key, q.shape) | 1
    return OptimisticSolution(
        policy=jnp.where(tied, noise, 0).argmax(-1).astype(jnp.int32),
        gain=last.gain,
        values=last.values,
        sweeps=last.sweeps,
        converged=last.excess < 0,
    )


@_evi.defjvp
def _evi_jvp(primals: tuple, tangents: tuple) -> tuple[OptimisticSolution, OptimisticSolution]:
    best = _evi(*primals)

    def advantages(confidence: ConfidenceSet, values: Array) -> Array:
        return confidence.bellman()(values) - values[:, None]

    change = implicit.gain_tangent(
        advantages, primals[1], tangents[1], best.values, best.policy, best.values.argmax()
    )
    return best, implicit.only_gain(best, change)
