"""Extended value iteration."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import random, rows
from jaxstruct._core.pytree import PyTree
from jaxstruct._learners.protocol import ConfidenceSet
from jaxstruct._mdp.tables import floats

MAX_SWEEPS = 10_000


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


def evi(
    key: Array,
    confidence: ConfidenceSet,
    values: ArrayLike,
    *,
    tolerance: ArrayLike,
    max_sweeps: ArrayLike = MAX_SWEEPS,
) -> OptimisticSolution:
    """Find the policy of highest gain over a set of MDPs (Jaksch et al., 2010).

    Args:
        key: Breaks ties between actions whose values agree to within rounding, or 1e-9.
        confidence: An `L1Set`, or any object with its `backup` method.
        values: [S] the values to start from: zeros, or those of the last call.
        tolerance: Stop once the span of an update is below this, or below what rounding allows.
    """
    key, values = random.as_key(key), floats(values)
    rounding = 4 * float(jnp.finfo(values.dtype).eps)
    State = tuple[Array, Array, Array, Array]

    def sweep(state: State) -> State:
        values, _, sweeps, _ = state
        values = values - values.max()
        updated = rows.largest(confidence.backup(values))
        change = updated - values
        excess = change.max() - change.min() - jnp.maximum(tolerance, -rounding * values.min())
        return updated, values, sweeps + 1, excess.astype(values.dtype)

    updated, values, sweeps, excess = lax.while_loop(
        lambda state: (state[3] >= 0) & (state[2] < max_sweeps),
        sweep,
        (values, values, jnp.int32(0), floats(0)),
    )
    q = confidence.backup(values)
    best = rows.largest(q)[:, None]
    tied = q >= best - jnp.maximum(1e-9, rounding * (1 + abs(best)))
    noise = random.table_bits(key, q.shape)[0] | 1
    change = updated - values
    return OptimisticSolution(
        policy=jnp.where(tied, noise, 0).argmax(-1).astype(jnp.int32),
        gain=(change.max() + change.min()) / 2,
        values=updated,
        sweeps=sweeps,
        converged=excess < 0,
    )
