"""Run a study: the `sweep` function and command."""

import argparse
import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxstruct._app import options, store, tables, team
from jaxstruct._app.entries import Entry
from jaxstruct._app.expansion import Expansion
from jaxstruct._app.study import Description, read_study
from jaxstruct._app.summaries import summarize
from jaxstruct._colme.simulate import EPSILONS
from jaxstruct._core.batch import runs_together
from jaxstruct._core.checks import InputError

if TYPE_CHECKING:
    import xarray

FIGURES = options.figures("sweep.png", "curves:sweep_figure")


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
            and with more runs it makes only the new ones.
        schedule: As for `simulate_many`.
        bounds: Add the regret bounds that apply, as curves.
        progress: Show a progress bar.
    """
    runs_together(schedule)
    crew, folder = team.Team(shared=out is not None), None
    with contextlib.ExitStack() as held:
        with crew.step():
            plan = read_study(study)
            expansion = Expansion(plan, schedule)
            record = plan.record() | {"x64": jax.enable_x64.value, "sha256": expansion.digests}
            curves = expansion.grid.bounds() if bounds else {}
            if out is not None:
                folder = store.Folder(Path(out).expanduser(), record, FIGURES)
                if crew.leads:
                    held.enter_context(folder.locked())
        grid = expansion.grid
        grid.fill(folder, crew, quiet=not progress)
        with crew.step():
            if crew.leads:
                labels = {key: _labels(values) for key, values in plan.axes.items()}
                labels |= grid.coordinates()
                labels |= {"epsilon": list(EPSILONS)} if plan.subject == "variant" else {}
                data = store.labelled(grid.variables() | curves | grid.facts(), labels, record)
                if folder:
                    folder.save(data, summarize(data))
    return data if crew.leads or out is None else store.load_results(Path(out).expanduser())


def _labels(values: list[Any]) -> Any:
    if isinstance(values[0], Entry):
        return [entry.label for entry in values]
    if isinstance(values[0], list):
        return [", ".join(f"{x:g}" for x in value) for value in values]
    return np.array(values)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "sweep",
        help="run a study file, and resume it if it was interrupted",
        description="Run every combination of the settings in a TOML file. With --out, the same "
        "command resumes after any interruption.",
    )
    parser.add_argument("study", metavar="STUDY", type=options.path, help="a TOML file")
    options.add_output(parser)
    options.add_bounds(parser)
    add = parser.add_argument_group("several machines, which share the --out folder").add_argument
    add("--coordinator", metavar="HOST:PORT", help="an address of process 0, which listens there")
    add("--processes", type=int, help="how many there are")
    add("--process-id", type=int, help="this one's number, from 0")
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    cluster = (args.coordinator, args.processes, args.process_id)
    if cluster != (None, None, None):
        if None in cluster or args.out is None:
            raise InputError("--coordinator, --processes, --process-id and --out go together")
        team.join(*cluster)
    run_and_print(args.study, args)


def run_and_print(study: Description, args: argparse.Namespace) -> None:
    data = sweep(
        study, args.out, schedule=args.schedule, bounds=args.bounds, progress=not args.json
    )
    if jax.process_index() == 0:
        if args.json:
            rows = summarize(data).reset_index().to_json(orient="records", double_precision=15)
            print(json.dumps({"summary": json.loads(rows)}))
        else:
            print(tables.report(data, "text"), *tables.warnings(data), sep="\n\n")
        options.announce(args, FIGURES)
