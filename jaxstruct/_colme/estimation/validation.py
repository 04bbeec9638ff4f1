"""Compares methods with the local mean on held-out samples."""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from jaxstruct._colme.estimation.methods import Method
from jaxstruct._colme.estimation.noise import Model
from jaxstruct._colme.estimation.tables import Table
from jaxstruct._core import InputError

if TYPE_CHECKING:
    import pandas

_ENOUGH = 20_000  # held-out means; with more agents, fewer folds are scored
_SPIKE = 200.0  # held-out samples that raise an agent's variance by more than this factor are wild


def held_out_errors(
    table: Table, weighing: Model, methods: Sequence[Method], confidence: float
) -> "pandas.DataFrame":
    """Return each method's `error`, its `difference` from the local means', and an interval.

    An agent's squared errors are weighted by the median variance over its own, under the model
    `weighing`, so that no agent swamps the rest. Those variances come from the samples that are
    kept, since a weight that depended on the held-out ones would favour the local means. Only
    an agent with a wild held-out sample is weighted by all of its samples.

    Given the estimates e and l, the difference (e − h)² − (l − h)² is linear in the held-out mean
    h, so its variance is 4 (e − l)² Var(h). Folds share their samples, which can double that.
    """
    import pandas

    if not table.can_be_split:
        raise InputError("no agent has two samples, so none can be held out")
    moments, whole = table.moments, weighing.noise(table.moments)
    has_samples, room = moments.counts > 0, int(moments.counts.max())
    tiny = np.finfo(float).tiny
    unit = max(np.median(whole.variances[has_samples]), tiny)
    scorable = np.count_nonzero(moments.freedom) or np.count_nonzero(has_samples)
    sums, times = np.zeros((3, len(methods), len(has_samples))), np.zeros(len(has_samples))
    for kept, held in itertools.islice(table.splits(), math.ceil(_ENOUGH / scorable)):
        own = kept.moments
        variances = weighing.noise(own).variances
        variances = (
            np.where(whole.variances > _SPIKE * variances, whole.variances, variances) + tiny
        )
        is_scored = (held.counts > 0) & (own.counts > 0)
        times += is_scored
        for index, method in enumerate(methods):
            found = method.run(kept, room).values
            error = (found - held.means) ** 2 / variances
            difference = error - (own.means - held.means) ** 2 / variances
            held_variances = held.over_counts(whole.variances / variances)
            variance = 4 * (found - own.means) ** 2 / variances * held_variances
            sums[:, index] += np.where(is_scored, (error, difference, variance), 0)
    weights = (times > 0) / times.clip(1) / max(np.count_nonzero(times), 1)
    error, difference = unit * sums[:2] @ weights
    freedom = np.inf if weighing.dispersion is not None else moments.freedom.sum()
    factor = special.stdtrit(freedom, (1 + confidence) / 2)
    margin = unit * factor * np.sqrt(min(times.max(), 2) * sums[2] @ weights**2)
    columns = {
        "error": error,
        "difference": difference,
        "low": difference - margin,
        "high": difference + margin,
    }
    return pandas.DataFrame(columns, pandas.Index([x.name for x in methods], name="method"))


def warn_of_losses(errors: "pandas.DataFrame") -> None:
    for name, row in errors.iterrows():
        local = row["error"] - row["difference"]
        if row["low"] > 1e-3 * local > 0:
            warnings.warn(
                f"{name} loses to the local means on held-out samples: its weighted squared error "
                f"is {row['error']:.4g}, and theirs {local:.4g}",
                RuntimeWarning,
                stacklevel=4,
            )
