"""The times at which a run records its results."""

from collections.abc import Sequence

import numpy as np

from jaxstruct._core import checks, limits

Checkpoints = int | Sequence[float] | np.ndarray


def checkpoint_times(checkpoints: Checkpoints, horizon: int) -> np.ndarray:
    """That many evenly spaced times, or the given ones in order; the last is the horizon."""
    if checks.is_traced(checkpoints):
        raise checks.InputError(
            "checkpoints must be static: pass a number, a list or a NumPy array"
        )
    times = checks.numbers("checkpoints", checkpoints)
    if times.ndim == 0:
        count = min(checks.whole_number("checkpoints", times, 1, limits.CHECKPOINTS), horizon)
        return np.arange(1, count + 1, dtype=np.int64) * horizon // count
    checks.within_limit("the number of checkpoints", times.size, limits.CHECKPOINTS)
    bad = ~((times >= 1) & (times <= horizon) & (times == np.floor(times)))
    if bad.any():
        raise checks.InputError(
            f"checkpoints must be whole numbers from 1 to the horizon, not {times[bad][0]}"
        )
    return np.union1d(times.astype(np.int64), [horizon])
