"""The `regret` command."""

import argparse
import json
from typing import Any

import numpy as np
from tabulate import tabulate

from jaxstruct._app import catalog, options, store, summaries, tables
from jaxstruct._app.cells import TIMINGS, Grid
from jaxstruct._app.families import Setting
from jaxstruct._app.team import Team
from jaxstruct._core import checks
from jaxstruct._engine.request import check_learner
from jaxstruct._mdp.model import MDP

FIGURES = options.figures("regret.png", "curves:sweep_figure")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "regret",
        help="compare learners' regret in one MDP",
        description="Compare learners' regret in one MDP, on every usable core.",
        epilog=tables.CAVEAT,
    )
    add = parser.add_argument
    add(
        "env",
        metavar="ENV",
        help=f"{', '.join(catalog.ENVIRONMENTS)}, {catalog.OTHER_ENVIRONMENTS}",
    )
    add("learners", metavar="LEARNER", nargs="+", help=", ".join(catalog.LEARNERS))
    options.add_common(parser, horizon=100_000, runs=100, delta=0.05)
    add("--alpha", type=float, default=4.0, help="c-ucrl's merge limit, at least 1 (default 4)")
    add("--relabel", action="store_true", help="renumber states and actions at random in each run")
    add("--growth", type=float, default=1.0, help="of a count in one episode (default 1, doubling)")
    options.add_file_options(parser)
    options.add_bounds(parser)
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    settings = options.check_common(args)
    checks.ALPHA.check(args.alpha)
    checks.GROWTH.check(args.growth)
    names = catalog.known_names("learner", args.learners, catalog.LEARNERS)
    mdp = options.environment(args.env, args, args.horizon)
    learners = [catalog.make_learner(name, **vars(args)) for name in names]
    for learner in learners:
        check_learner(mdp, learner)
    setting = Setting(mdp)
    shared = {name: getattr(args, name) for name in ("seed", "horizon", "relabel")}
    cells = [
        setting.cell(*pair, args.schedule, **shared) for pair in zip(names, learners, strict=True)
    ]
    grid = Grid({"learner": len(names)}, cells, args.runs)
    bounds = grid.bounds() if args.bounds else {}
    study = {
        "command": "regret",
        "env": options.title(args.env),
        "env_sha256": store.digest(mdp, *[True] * mdp.bernoulli),
        "learner": names,
        **settings,
        "alpha": args.alpha,
        "relabel": args.relabel,
    }
    study |= {"growth": args.growth} if args.growth != 1 else {}  # a stored study may lack the key
    folder = options.open_folder(args, study, FIGURES)

    grid.fill(folder, Team(shared=False), quiet=args.json)
    variables = grid.timings() | grid.variables() | bounds
    data = store.labelled(variables, {"learner": names, **grid.coordinates()}, study)
    if data["left_confidence_set"].notnull().all():
        data["left_confidence_set"] = data["left_confidence_set"].astype(bool)
    data.attrs.update(gain=float(setting.truth.gain), classes=int(np.max(setting.classes)) + 1)
    summary = _summary(data)
    print(_as_json(data, summary) if args.json else _as_text(data, summary, study, mdp), flush=True)
    options.save(args, folder, data, summary)


def _summary(data: Any) -> Any:
    table = summaries.summarize(data).rename(columns={"mean": "regret"})
    table["cap_hits"] = data["cap_hits"].sum("run")
    table = table.join(data[list(TIMINGS)].to_dataframe())
    first = ["regret", "se", "cap_hits", "compile_seconds", "episodes", "pseudo_regret", "seconds"]
    return table[list(dict.fromkeys([*first, "share_left_confidence_set", *table]))]


def _as_json(data: Any, summary: Any) -> str:
    learners = options.json_rows(summary, ["regret", "se", "seconds", "compile_seconds"])
    return json.dumps({"gain": data.gain, "classes": data.classes, "learners": learners})


def _as_text(data: Any, summary: Any, study: dict[str, Any], mdp: MDP) -> str:
    columns = {
        "regret": ("regret", ",.1f"),
        "se": ("s.e.", ",.1f"),
        "median": ("median", ",.1f"),
        "p95": ("95th perc.", ",.1f"),
        "episodes": ("episodes", ",.0f"),
        "share_left_confidence_set": ("lost true MDP", ".0%"),
        "seconds": ("seconds", ".2f"),
        "compile_seconds": ("compiling", ".1f"),
    }
    if summary["regret"].abs().max() < 10:
        columns.update(regret=("regret", ".4g"), se=("s.e.", ".2g"))
        columns.update(median=("median", ".4g"), p95=("95th perc.", ".4g"))
    headers, formats = zip(("learner", ""), *columns.values(), strict=True)
    rows = [
        [name, *map(options.json_number, row)] for name, row in summary[list(columns)].iterrows()
    ]
    parts = [
        f"{study['env']}: {mdp.n_states:,} states, {mdp.n_actions:,} actions, {data.classes:,} "
        f"classes, gain {data.gain:.6g}; {study['runs']:,} runs of {study['horizon']:,} steps",
        tabulate(rows, headers, floatfmt=formats, missingval="-"),
    ]
    return "\n\n".join(parts + tables.warnings(data))
