"""The times at which a run records its results."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core import checks, limits

Checkpoints = int | Sequence[float] | np.ndarray
CHECKPOINTS = 100  # by default


def checkpoint_times(checkpoints: Checkpoints, horizon: float) -> Array:
    """Return that many evenly spaced times, or the given ones in order. The last is the horizon."""
    steps = checks.whole_number("horizon", horizon, 1, limits.HORIZON)
    if checks.is_traced(checkpoints):
        raise checks.InputError(
            "checkpoints must be static: pass a number, a list or a NumPy array"
        )
    times = checks.numbers("checkpoints", checkpoints)
    if times.ndim == 0:
        count = min(checks.whole_number("checkpoints", times, 1, limits.CHECKPOINTS), steps)
        return _known(np.arange(1, count + 1, dtype=np.int64) * steps // count)
    checks.within_limit("the number of checkpoints", times.size, limits.CHECKPOINTS)
    bad = ~((times >= 1) & (times <= steps) & (times == np.floor(times)))
    if bad.any():
        raise checks.InputError(
            f"checkpoints must be whole numbers from 1 to the horizon, not {times[bad][0]}"
        )
    return _known(np.union1d(times.astype(np.int64), [steps]))


def _known(times: np.ndarray) -> Array:
    with jax.ensure_compile_time_eval():  # so that they can be read under `jit`
        return jnp.asarray(times, jnp.int32)
