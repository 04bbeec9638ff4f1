"""The `regret` command."""

import argparse
import dataclasses
import json
from functools import partial
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

from jaxstruct._app import catalog, options, store
from jaxstruct._core import checks
from jaxstruct._engine.request import checked_truth, make_request
from jaxstruct._engine.simulate import check_runs, compile_runs
from jaxstruct._mdp.model import MDP
from jaxstruct._structure.classes import exact_classes

_FIGURE = "regret.png"
_CAVEAT = (
    "c-ucrl's radius has no coverage guarantee, and much of its lead is narrowness, not structure:"
    "\ncompare with ucrl2-l at --radius-scale 0.2."
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "regret",
        help="compare learners' regret in one MDP",
        description="Compare learners' regret in one MDP, on every usable core.",
        epilog=_CAVEAT,
    )
    add = parser.add_argument
    add("env", metavar="ENV", help=f"{', '.join(catalog.ENVIRONMENTS)}, or an .npz file")
    add("learners", metavar="LEARNER", nargs="+", help=", ".join(catalog.LEARNERS))
    options.add_common(parser, horizon=100_000, runs=100, delta=0.05)
    add("--alpha", type=float, default=4.0, help="c-ucrl's merge limit, at least 1 (default 4)")
    add("--relabel", action="store_true", help="renumber states and actions at random in each run")
    add("--reward-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="of an .npz's rewards")
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    settings = options.check_common(args)
    checks.ALPHA.check(args.alpha)
    names = catalog.known_names("learner", args.learners, catalog.LEARNERS)
    mdp = catalog.make_environment(args.env, args.reward_range)
    learners = {
        name: catalog.make_learner(
            name, delta=args.delta, alpha=args.alpha, radius_scale=args.radius_scale
        )
        for name in names
    }
    request = make_request(mdp, args.horizon, 100, coverage=True, misclustering=False, trace=False)
    for learner in learners.values():
        check_runs(mdp, learner, request, args.runs)
    study = {
        "command": "regret",
        "env": options.title(args.env),
        "env_sha256": store.digest(mdp, *[True] * mdp.bernoulli),
        "learner": names,
        **settings,
        "alpha": args.alpha,
        "relabel": args.relabel,
    }
    if args.out:
        store.claim(args.out, study, [_FIGURE])

    classes = exact_classes(mdp)
    truth = dataclasses.replace(checked_truth(mdp, learners[names[0]], request), classes=classes)
    key, timed = jax.random.key(args.seed), {}
    for name, learner in learners.items():
        batch = partial(
            compile_runs, (key, truth, learner, request), args.runs, args.relabel, args.schedule
        )
        timed[name] = options.run_timed(name, batch, args.runs, args.json)

    data = _dataset(timed, study)
    data.attrs.update(gain=float(truth.gain), classes=int(np.max(classes)) + 1)
    summary = _summary(data)
    print(_as_json(data, summary) if args.json else _as_text(data, summary, study, mdp), flush=True)
    if args.out:
        from jaxstruct._app.plots import regret_figure

        options.save(args, data, summary, {_FIGURE: regret_figure})


def _dataset(timed: dict[str, options.Timed], study: dict[str, Any]) -> Any:
    runs = [entry.result for entry in timed.values()]
    variables = options.timings(timed, "learner")
    for name in ("regret", "pseudo_regret", "episodes", "cap_hits", "left_confidence_set"):
        values = np.stack([getattr(run, name) for run in runs])
        variables[name] = (("learner", "run", "time")[: values.ndim], values)
    labels = {"learner": list(timed), "run": np.arange(study["runs"]), "time": runs[0].times[0]}
    return store.labelled(variables, labels, study)


def _summary(data: Any) -> Any:
    final = data.isel(time=-1, drop=True).astype(float)
    table = final.mean("run").rename(left_confidence_set="share_left_confidence_set")
    table["se"] = store.standard_error(final["regret"])
    table["cap_hits"] = data["cap_hits"].sum("run")
    return table[["regret", "se", *sorted(set(table) - {"regret", "se"})]].to_dataframe()


def _as_json(data: Any, summary: Any) -> str:
    learners = options.json_rows(summary, ["regret", "se", "seconds", "compile_seconds"])
    return json.dumps({"gain": data.gain, "classes": data.classes, "learners": learners})


def _as_text(data: Any, summary: Any, study: dict[str, Any], mdp: MDP) -> str:
    columns = {
        "regret": ("regret", ",.1f"),
        "se": ("s.e.", ",.1f"),
        "episodes": ("episodes", ",.0f"),
        "share_left_confidence_set": ("lost true MDP", ".0%"),
        "seconds": ("seconds", ".2f"),
        "compile_seconds": ("compiling", ".1f"),
    }
    if summary["regret"].abs().max() < 10:
        columns.update(regret=("regret", ".4g"), se=("s.e.", ".2g"))
    headers, formats = zip(("learner", ""), *columns.values(), strict=True)
    rows = [
        [name, *map(options.json_number, row)] for name, row in summary[list(columns)].iterrows()
    ]
    parts = [
        f"{study['env']}: {mdp.n_states:,} states, {mdp.n_actions:,} actions, {data.classes:,} "
        f"classes, gain {data.gain:.6g}; {study['runs']:,} runs of {study['horizon']:,} steps",
        tabulate(rows, headers, floatfmt=formats, missingval="-"),
    ]
    for name, hits in summary["cap_hits"][summary["cap_hits"] > 0].items():
        parts.append(f"{name}: planning stopped at its sweep cap in {hits:,} episodes.")
    return "\n\n".join(parts + [_CAVEAT] * ("c-ucrl" in summary.index))
