"""The `bench` command."""

import argparse
import json
import math
import time
from typing import Any

import jax
import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from jaxstruct._app import catalog, options, store
from jaxstruct._core import batch, checks, limits
from jaxstruct._engine.request import checked_truth, make_request
from jaxstruct._engine.simulate import work_for

FIGURES = options.figures("bench.png", "plots:bench_figure")
_ENV, _HORIZON = "ergodic-riverswim-25", 200_000
# Final regret in that setting from an independent C program: mean, standard error, runs.
REFERENCE = {
    "ucrl2-l": (61_486, 284, 500),
    "c-ucrl-known": (16_659, 454, 500),
    "c-ucrl-classes": (58_724, 1_995, 200),
    "c-ucrl": (4_747, 183, 500),
    "c-psrl-known": (459, 21, 500),
}
_FEWEST_TO_CHECK = 16  # regret is skewed, so a smaller mean is too far from normal


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure this machine's speed",
        description=f"Time 1, 4, 16, ... runs of {_HORIZON:,} steps on {_ENV}, on JAX's default "
        "device, and check their regret against reference values.",
    )
    add = parser.add_argument
    add("learners", metavar="LEARNER", nargs="*", default=["ucrl2-l"], help=", ".join(REFERENCE))
    add("--max-runs", type=float, default=16_384, help="the largest batch (default %(default)s)")
    options.add_output(parser)
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    names = catalog.known_names("learner", args.learners, REFERENCE)
    most = checks.whole_number("--max-runs", args.max_runs, 1, limits.RUNS // 10)
    sizes = [4**power for power in range(most.bit_length()) if 4**power < most] + [most]
    device, together = batch.default_device(), batch.runs_together(args.schedule)
    study = {
        "command": "bench",
        "learner": names,
        "max_runs": most,
        "device": device.device_kind
        + f", {batch.usable_cores()} cores" * (device.platform == "cpu"),
        "schedule": "parallel" if together else "sequential",
    }
    folder = options.open_folder(args, study, FIGURES)

    rows = [[_measure(name, runs, args) for runs in sizes] for name in names]
    variables = {
        field: (("learner", "runs"), [[cell[field] for cell in row] for row in rows])
        for field in rows[0][0]
    }
    data = store.labelled(variables, {"learner": names, "runs": sizes}, study)
    summary = data.to_dataframe()
    print(_as_json(summary, study) if args.json else _as_text(summary, study), flush=True)
    options.save(args, folder, data, summary)
    if (worst := summary["z"].abs().max()) > 4:
        raise SystemExit(
            f"jaxstruct: a mean regret is {worst:.1f} standard errors off its reference"
        )


def _measure(name: str, runs: int, args: argparse.Namespace) -> dict[str, float]:
    mdp, learner = catalog.make_environment(_ENV), catalog.LEARNERS[name]()
    request = make_request(mdp, _HORIZON, 1)
    job = (jax.random.key(0), checked_truth(mdp, learner, request), learner, request)
    with tqdm(total=runs, desc=name, unit="run", disable=args.json) as bar:
        began = time.perf_counter()
        program = batch.Batch(work_for(job, False, args.schedule), runs)
        bar.reset()
        compiled = time.perf_counter()
        regret = float(np.mean(program.run(bar.update).regret, dtype=float))
        seconds = time.perf_counter() - compiled
    expected, error, reference_runs = REFERENCE[name]
    score = (regret - expected) / (error * math.sqrt(1 + reference_runs / runs))
    return {
        "steps_per_second": runs * _HORIZON / seconds,
        "seconds": seconds,
        "compile_seconds": compiled - began,
        "regret": regret,
        "z": score if runs >= _FEWEST_TO_CHECK else math.nan,
    }


def _as_json(summary: Any, study: dict[str, Any]) -> str:
    learners = {
        name: options.json_rows(summary.loc[name], list(summary)) for name in study["learner"]
    }
    return json.dumps(
        {"device": study["device"], "schedule": study["schedule"], "learners": learners}
    )


def _as_text(summary: Any, study: dict[str, Any]) -> str:
    rows = [[*index, *map(options.json_number, row)] for index, row in summary.iterrows()]
    headers = ["learner", "runs", "steps/s", "seconds", "compiling", "regret", "z"]
    formats = ["", "", ".3g", ".3f", ".1f", ",.0f", "+.1f"]
    return (
        f"{study['device']}; {study['schedule']} schedule; jax {jax.__version__}\n\n"
        f"{tabulate(rows, headers, floatfmt=formats, missingval='-')}\n\n"
        "z: the distance from the reference regret, in standard errors. Past 4 is a failure."
    )
