"""Statistics over runs. Regret is heavy-tailed, so a mean and its standard error say too little."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstruct._app import catalog, store
from jaxstruct._core.checks import InputError

if TYPE_CHECKING:
    import xarray

SUBJECTS = ("learner", "variant", "policy")
_RESAMPLES = 2000


def standard_error(values: "xarray.DataArray") -> "xarray.DataArray":
    """Of the mean over runs; NaN for a single run."""
    if values.sizes["run"] == 1:
        return values.mean("run") * float("nan")
    return values.astype(float).std("run", ddof=1) / values.sizes["run"] ** 0.5


def subject_of(data: Any) -> str:
    return next(name for name in SUBJECTS if name in data.dims)


def finals(data: "xarray.Dataset") -> dict[str, "xarray.DataArray"]:
    """Each measure that gives one number a run, the main one first. A curve gives its last."""
    if "run" not in data.dims:
        raise InputError("these results hold no runs to summarise")
    found: dict[str, xarray.DataArray] = {}
    for name, values in data.reset_coords(drop=True).items():
        if "run" in values.dims and not {"class", "arm"} & set(values.dims) and name != "conv_sd":
            last = values.isel(time=-1, drop=True, missing_dims="ignore").astype(float)
            if "epsilon" in last.dims:
                found |= {
                    f"{name}_{e}": last.sel(epsilon=e, drop=True) for e in last["epsilon"].values
                }
            else:
                found[str(name)] = last
    main = "regret" if "regret" in found else "error"
    return {main: found[main], **found}


def final(data: "xarray.Dataset", measure: str | None) -> tuple[str, "xarray.DataArray"]:
    measures = finals(data)
    name = next(iter(measures)) if measure is None else measure
    if name not in measures:
        raise catalog.unknown("measure", name, measures)
    return name, measures[name]


def _bootstrap(values: np.ndarray) -> np.ndarray:
    """[2, ...] the percentile 95% interval for the mean of the last axis.

    Every series is resampled by the same seeds, so a row does not depend on which others are there.
    """
    runs, generator = values.shape[-1], np.random.default_rng(0)
    if runs == 1:
        return np.full((2, *values.shape[:-1]), np.nan)
    draws = (
        np.bincount(generator.integers(runs, size=runs), minlength=runs) for _ in range(_RESAMPLES)
    )
    means = np.stack([np.einsum("...i,i", values, times.astype(float)) for times in draws]) / runs
    return np.quantile(means, [0.025, 0.975], axis=0)


def statistics(values: "xarray.DataArray", baseline: str | None = None) -> "xarray.Dataset":
    """Of one number a run, and of its difference from the baseline's on the same seed."""
    subject = subject_of(values)
    names = [str(name) for name in values[subject].values]
    if baseline is not None and baseline not in names:
        raise catalog.unknown("baseline", baseline, names)
    values = values.transpose(..., "run")
    difference = values - values.sel({subject: baseline or names[0]}, drop=True)
    table = values.mean("run", skipna=False).to_dataset(name="mean")
    dims = table["mean"].dims
    low, high = _bootstrap(np.stack([values, difference.transpose(*values.dims)]))
    table["se"] = standard_error(values)
    table["low"], table["high"] = (dims, low[0]), (dims, high[0])
    table["median"] = dims, np.median(values, axis=-1)
    table["p95"] = dims, np.quantile(values, 0.95, axis=-1)
    table["difference"] = difference.mean("run", skipna=False)
    table["difference_low"], table["difference_high"] = (dims, low[1]), (dims, high[1])
    table["share_below_baseline"] = (difference < 0).mean("run")
    return table


def summarize(
    data: "xarray.Dataset", *, measure: str | None = None, baseline: str | None = None
) -> Any:
    """A pandas table of results with runs, one row a setting.

    The columns `mean`, `se`, `low`, `high`, `median` and `p95` describe the measure at the horizon;
    `low` and `high` are a 95% bootstrap interval for the mean. `difference`, with its own interval,
    and `share_below_baseline` compare each run with the baseline's on the same seed. The other
    measures' means follow.

    Args:
        measure: By default `regret`, or for ColME `error`.
        baseline: The label of an algorithm, by default the first.
    """
    import xarray

    def of_first(runs: int | None) -> "xarray.Dataset":
        part = data.isel(run=slice(runs), missing_dims="ignore")
        name, values = final(part, measure)
        table = statistics(values, baseline)
        for other, numbers in finals(part).items():
            if other != name:
                share = "share_" * (other == "left_confidence_set")
                table[share + other] = numbers.mean("run", skipna=False)
        return table

    counts = store.study_of(data).get("runs")
    if isinstance(counts, list):
        table = xarray.concat(map(of_first, counts), "runs").assign_coords(runs=counts)
        table = table.transpose(..., "runs")
    else:
        table = of_first(None)
    return table.to_dataframe(table["mean"].dims)
