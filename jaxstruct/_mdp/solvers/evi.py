"""Extended value iteration."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, random, rows, schedule
from jaxstruct._core.checks import expect_shape, floats
from jaxstruct._core.fusion import largest_of_each
from jaxstruct._mdp.availability import checked_mask
from jaxstruct._mdp.protocol import Backup, ConfidenceSet, restricted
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
    source: Array  # what the policy is read from: the [A, S] action values, or the last values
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
    available: Any = None,
) -> OptimisticSolution:
    """Find the policy of highest gain over a set of MDPs (Jaksch et al., 2010).

    The gain and the values are differentiated at the fixed point, so their derivatives in the set,
    and through that in δ, are as exact as the tolerance allows.

    Args:
        key: Breaks ties between actions whose values agree to within rounding, or 1e-9.
        confidence: An `L1Set`, or any pytree with its `bellman` method.
        values: [S] the values to start from: zeros, or those of the last call.
        tolerance: Stop once the span of an update is below this, or below what rounding allows.
        available: [S, A] the actions to choose from. An `L1Set` built from counts knows them.
    """
    mask = getattr(confidence, "available_actions", None)
    if available is not None:
        mask = checked_mask(available, (len(floats(values)), None))
    confidence = restricted(confidence, mask)
    return _evi(
        random.as_key(key), confidence, floats(values), floats(tolerance), jnp.asarray(max_sweeps)
    )


def _rounding(values: Array) -> float:
    return 4 * float(jnp.finfo(values.dtype).eps)


def best_actions(key: Array, q: Array) -> Array:
    """Return the best of each row of [..., A] action values. Near ties are broken at random."""
    best = rows.largest(q)[..., None]
    tied = q >= best - jnp.maximum(1e-9, _rounding(q) * (1 + abs(best)))
    return jnp.where(tied, random.table_bits(key, q.shape) | 1, 0).argmax(-1).astype(jnp.int32)


def _judge(values: Array, updated: Array, tolerance: Array) -> tuple[Array, Array, Array]:
    """Return a sweep's new values, its gain, and the excess of its span over the tolerance."""
    change = updated - values
    top, depth, most, least = largest_of_each(updated, -values, change, -change)
    excess = most + least - jnp.maximum(tolerance, _rounding(values) * depth)
    return updated - top, (most - least) / 2, floats(excess)


def _iterate(
    bellman: Callable[[Array], Array], start: _Sweep, tolerance: Array, cap: Array
) -> tuple[_Sweep, Array]:
    """Sweep until convergence; return the last sweep and its [S, A] action values."""
    simple = isinstance(bellman, Backup)  # any other map may be too large to unroll
    known = bellman if isinstance(bellman, Backup) else Backup(lambda values, _: bellman(values))
    block = known.block

    def backup(values: Array) -> Array:
        return known.given_best(values, 0.0)

    def goes_on(state: _Sweep) -> Array:
        return (state.excess >= 0) & (state.sweeps < cap)

    def sweep(state: _Sweep) -> _Sweep:
        q = backup(state.values).T  # the layout that vectorises
        values, gain, excess = _judge(state.values, rows.largest(q.T), tolerance)
        return _Sweep(values, q, gain, excess, state.sweeps + 1)

    def untested(values: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        updated = backup(values).max(-1)
        return updated - updated.max(), (values, updated)

    def several(state: _Sweep) -> _Sweep:
        """Make a block of sweeps, test them all at once, and keep the first that may stop."""
        _, made = lax.scan(untested, state.values, length=block, unroll=simple)
        values, gain, excess = jax.vmap(_judge, (0, 0, None))(*made, tolerance)
        number = jnp.arange(block, dtype=jnp.int32)
        each = _Sweep(values, made[0], gain, excess, state.sweeps + 1 + number)
        last = jnp.where(goes_on(each), block - 1, number).min()
        return jax.tree.map(lambda x: rows.take(x, last), each)

    if not schedule.is_parallel():
        last = lax.while_loop(goes_on, sweep, start)
        return last, last.source.T
    last = lax.while_loop(goes_on, several, start._replace(source=start.values))
    return last, backup(last.source)


@jax.custom_jvp
def _evi(
    key: Array, confidence: ConfidenceSet, values: Array, tolerance: Array, max_sweeps: Array
) -> OptimisticSolution:
    bellman = confidence.bellman()
    first = jax.eval_shape(lambda values: bellman(values), values)
    expect_shape("the result of bellman()", first, (len(values), None), "[S, A], with S values")
    blank = jnp.zeros(first.shape[::-1], values.dtype)
    start = _Sweep(values - values.max(), blank, floats(0), floats(0), jnp.int32(0))
    last, q = _iterate(bellman, start, tolerance, jnp.maximum(max_sweeps, 1))
    return OptimisticSolution(
        policy=best_actions(key, q),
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

    gain, values = implicit.tangents(advantages, primals[1], tangents[1], best.values, best.policy)
    return best, implicit.with_tangents(best, gain=gain, values=values)
