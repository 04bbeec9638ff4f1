"""The report of a study, and `sweep`, which runs a study and stores that report."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from jaxstruct._io.folders import Folder
from jaxstruct._report import curves, tables
from jaxstruct._report.report import Report
from jaxstruct._report.summaries import summarize
from jaxstruct._study.description import Description
from jaxstruct._study.run import run_study

if TYPE_CHECKING:
    import pandas
    import xarray


def _as_text(data: "xarray.Dataset", summary: "pandas.DataFrame") -> str:
    return tables.with_notes(tables.of_runs(data, summary, "text"), data)


def _as_json(data: "xarray.Dataset", summary: "pandas.DataFrame") -> dict[str, object]:
    rows = summary.reset_index().to_json(orient="records", double_precision=15)
    return {"summary": json.loads(rows)}


SWEEP = Report("sweep.png", curves.study_figure, _as_text, _as_json, summarize)


def sweep(
    study: Description,
    out: str | os.PathLike[str] | None = None,
    *,
    schedule: str = "auto",
    bounds: bool = False,
    progress: bool = True,
) -> "xarray.Dataset":
    """Run every combination of a study's settings, and return each run's curves, labelled.

    Under `jax.distributed`, every process makes this call with the same shared `out`.

    Args:
        study: A TOML file, or a dictionary with the same keys. There an environment may also be an
            `MDP`, and an algorithm a class, a function or an instance.
        out: A folder to store the results in. The same call then resumes after any interruption,
            and after any change to the study it makes only the runs that the folder lacks.
        schedule: As for `simulate_many`.
        bounds: Add the regret bounds that apply, as curves.
        progress: Show a progress bar.
    """

    def save(data: "xarray.Dataset", folder: Folder | None, heading: str) -> None:
        if folder:
            folder.save(data, summarize(data), SWEEP.draw)

    path = None if out is None else Path(out).expanduser()
    return run_study(
        study, path, save, SWEEP.figure_file, schedule=schedule, bounds=bounds, progress=progress
    )
