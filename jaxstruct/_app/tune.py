"""The `tune` command."""

import argparse
import json
import warnings
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxstruct._app import gradients, options, store
from jaxstruct._core import checks
from jaxstruct._gradients.tuning import LEARNING_RATE, WEAKER, default_optimizer, tune

FIGURES = options.figures("tuning.png", "plots:tuning_figure")
_NUMBERS = ("value", "value_se", "initial_value", "improvement_se")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="search for a better delta or alpha",
        description="Follow the gradient of an expected result, and report it on fresh seeds.",
        epilog=f"Note: {WEAKER}.",
    )
    gradients.add_subject(parser)
    add, pair = parser.add_argument, {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")}
    add("--tune", nargs="+", choices=("alpha", "delta"), help="default alpha if there is one")
    add("--delta", type=float, help="its value or start (default 0.05; 0.001 for colme)")
    add("--alpha", type=float, help="its value or start (default 4; 1 for colme)")
    add("--delta-bounds", default=[1e-6, 0.5], help="default 1e-6 0.5", **pair)
    add("--alpha-bounds", help="default 1 1000; 0 100 for colme", **pair)
    add("--steps", type=int, default=30, help="of the optimiser (default %(default)s)")
    add(
        "--learning-rate",
        type=float,
        default=LEARNING_RATE,
        help="Adam's first (default %(default)s)",
    )
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    subject = gradients.read_subject(args)
    delta, alpha, alpha_bounds = (
        (0.001, 1.0, [0, 100]) if subject.is_colme else (0.05, 4.0, [1, 1000])
    )
    delta = delta if args.delta is None else args.delta
    alpha = alpha if args.alpha is None else args.alpha
    bounds = {"delta": args.delta_bounds, "alpha": args.alpha_bounds or alpha_bounds}
    bounds = {
        name: bounds[name] for name in args.tune or ["alpha" if subject.has_alpha else "delta"]
    }
    learner, steps = (
        subject.build(delta, alpha),
        checks.whole_number("--steps", args.steps, 1, 10**6),
    )
    checks.non_negative("--learning-rate").check(args.learning_rate)
    study = {"command": "tune", **subject.study, "delta": delta, "alpha": alpha, "bounds": bounds}
    study.update(steps=steps, learning_rate=args.learning_rate)
    folder = options.open_folder(args, study, FIGURES)

    with (
        tqdm(total=steps, unit="step", disable=args.json, delay=1e-3) as bar,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", WEAKER)  # the report says it
        search = {"optimizer": default_optimizer(steps, args.learning_rate), "progress": bar.update}
        tuned = tune(
            jax.random.key(args.seed),
            subject.env,
            learner,
            bounds=bounds,
            steps=steps,
            **search,
            **subject.call,
        )
    report: dict[str, Any] = {
        "parameters": {name: float(x) for name, x in tuned.parameters.items()}
    }
    report |= {name: float(getattr(tuned, name)) for name in _NUMBERS}
    raised = "delta" in bounds and tuned.path["delta"][-1] > tuned.path["delta"][0]
    report["warning"] = WEAKER if raised else None
    print(json.dumps(report) if args.json else _as_text(report, study), flush=True)
    if args.out:
        variables = {name: ("step", np.asarray(path)) for name, path in tuned.path.items()}
        variables["value"] = ("step", np.append(tuned.values, tuned.value))
        data = store.labelled(variables, {"step": np.arange(steps + 1)}, study)
        data.attrs.update({name: report[name] for name in _NUMBERS})
        options.save(args, folder, data, data.to_dataframe())


def _as_text(report: dict[str, Any], study: dict[str, Any]) -> str:
    lines = [gradients.heading(study), ""]
    lines += [f"{name}: {study[name]:g} -> {x:.4g}" for name, x in report["parameters"].items()]
    before, after = report["initial_value"], options.with_error(report["value"], report["value_se"])
    gained = options.with_error(before - report["value"], report["improvement_se"])
    lines.append(
        f"On {4 * study['runs']:,} fresh seeds: {before:,.6g} -> {after}, better by {gained}."
    )
    return "\n".join(lines + [f"Note: {report['warning']}."] * bool(report["warning"]))
