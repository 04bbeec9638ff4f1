"""Compares methods with the local mean on held-out samples."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstruct._colme.estimation.logs import Log, Moments
from jaxstruct._colme.estimation.methods import Method
from jaxstruct._core import InputError

_FOLDS = 5
_ENOUGH = 20_000  # held-out means; with more agents, fewer folds are scored


def _folds(log: Log, moments: Moments) -> np.ndarray:
    """Deal each agent's samples to the folds in a way that does not depend on the rows' order."""
    rng, order = np.random.default_rng(0), np.lexsort((log.values, log.owners))
    order = order[np.argsort(log.owners[order] + rng.random(order.size) / 2, kind="stable")]
    folds = (log.ranks(order) + log.owners) % _FOLDS
    return np.where((moments.counts > 1)[log.owners], folds, -1).astype(np.int8)


def held_out_errors(
    log: Log, moments: Moments, methods: Sequence[Method], confidence: float
) -> Any:
    """Return a DataFrame of each method's `error`, its `difference` from local's, and an interval.

    Given the estimates e and l, the difference (e − h)² − (l − h)² is linear in the held-out mean
    h, so its variance is 4 (e − l)² Var(h). Folds share their samples, which can double that.
    """
    import pandas
    from scipy.special import stdtrit

    if not moments.freedom.any():
        raise InputError("no agent has two samples, so none can be held out")
    folds, sigmas, room = _folds(log, moments), moments.sigmas(), int(moments.counts.max())
    used = [x for x in range(_FOLDS) if (folds == x).any()]
    used = used[: math.ceil(_ENOUGH / np.count_nonzero(moments.freedom))]
    sums, times = np.zeros((3, len(methods), len(sigmas))), np.zeros(len(sigmas))
    for fold in used:
        kept, held = log.subset(folds != fold), log.subset(folds == fold).moments()
        own, is_scored = kept.moments(), held.counts > 0
        times += is_scored
        for index, method in enumerate(methods):
            if method.sigma is None and not own.freedom.any():
                method = method._replace(sigma=sigmas)
            found = method.run(kept, own, room).values
            error = (found - held.means) ** 2
            variance = 4 * (found - own.means) ** 2 * sigmas**2 / held.counts.clip(1)
            terms = error, error - (own.means - held.means) ** 2, variance
            sums[:, index] += np.where(is_scored, terms, 0)
    weights = (times > 0) / times.clip(1) / np.count_nonzero(times)
    error, difference = sums[:2] @ weights
    factor = stdtrit(moments.freedom.sum(), (1 + confidence) / 2)
    margin = factor * np.sqrt(min(len(used), 2) * sums[2] @ weights**2)
    columns = {
        "error": error,
        "difference": difference,
        "low": difference - margin,
        "high": difference + margin,
    }
    return pandas.DataFrame(columns, pandas.Index([x.name for x in methods], name="method"))


def warn_of_losses(errors: Any) -> None:
    for name, row in errors.iterrows():
        local = row["error"] - row["difference"]
        if row["low"] > 1e-3 * local > 0:
            warnings.warn(
                f"{name} loses to the local means on held-out samples: its squared error is "
                f"{row['error']:.4g}, and theirs {local:.4g}",
                RuntimeWarning,
                stacklevel=3,
            )
