"""The `bench` command."""

import argparse
import math
import time

import jax
import numpy as np
from tqdm import tqdm

from jaxstruct._cli import options
from jaxstruct._core import checks, devices, limits, names
from jaxstruct._io import results
from jaxstruct._mdp import reference
from jaxstruct._mdp.envs import catalog
from jaxstruct._mdp.family import LEARNERS, MDPS
from jaxstruct._mdp.simulation.jobs import make_job
from jaxstruct._report.bench import BENCH
from jaxstruct._runtime import batch

_ENV, _HORIZON = reference.FIRST_SETTING
# PSRL's mean comes from a few runs, so it would be no check of a small batch.
_LEARNERS = [name for name in reference.REGRET if name in LEARNERS and name != "psrl"]
_FEWEST_TO_CHECK = 16  # regret is skewed, so the mean of fewer runs is too far from normal


def add_parser(commands: options.Commands) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure this machine's speed",
        description=f"Time 1, 4, 16, ... runs of {_HORIZON:,} steps on {_ENV}, on JAX's default "
        "device, and check their regret against reference values.",
    )
    add = parser.add_argument
    add("learners", metavar="LEARNER", nargs="*", default=["ucrl2-l"], help=", ".join(_LEARNERS))
    add("--max-runs", type=float, default=16_384, help="the largest batch (default %(default)s)")
    options.add_output(parser)
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    learners = list(dict.fromkeys(names.look_up("learner", x, _LEARNERS) for x in args.learners))
    most = checks.whole_number("--max-runs", args.max_runs, 1, limits.RUNS // 10)
    sizes = [4**power for power in range(most.bit_length()) if 4**power < most] + [most]
    device = devices.local_devices()[0]
    schedule = "parallel" if batch.is_parallel(args.schedule) else "sequential"
    cores = f", {devices.usable_cores()} cores" if device.platform == "cpu" else ""
    study: dict[str, object] = {"command": "bench", "learner": learners, "max_runs": most}
    study.update(device=device.device_kind + cores, schedule=schedule)
    folder = options.open_folder(args, study, BENCH)

    rows = [[_measure(name, runs, args) for runs in sizes] for name in learners]
    variables = {
        field: (("learner", "runs"), [[cell[field] for cell in row] for row in rows])
        for field in rows[0][0]
    }
    data = results.labelled(variables, {"learner": learners, "runs": sizes}, study)
    options.publish(args, BENCH, data, folder)
    if (worst := data["z"].to_series().abs().max()) > 4:
        raise SystemExit(
            f"jaxstruct: a mean regret is {worst:.1f} standard errors off its reference"
        )


def _measure(name: str, runs: int, args: argparse.Namespace) -> dict[str, float]:
    mdp, learner = catalog.environment(_ENV)(), LEARNERS[name]()
    job = make_job(jax.random.key(0), mdp, learner, _HORIZON, checkpoints=1)
    with tqdm(total=runs, desc=name, unit="run", disable=args.json) as bar:
        began = time.perf_counter()
        program = batch.Batch(MDPS.simulator.work(job, args.schedule), runs)
        bar.reset()
        compiled = time.perf_counter()
        regret = float(np.mean(program.run(bar.update).regret, dtype=float))
        seconds = time.perf_counter() - compiled
    reference_runs, expected, error = reference.REGRET[name]
    score = (regret - expected) / (error * math.sqrt(1 + reference_runs / runs))
    return {
        "steps_per_second": runs * _HORIZON / seconds,
        "seconds": seconds,
        "compile_seconds": compiled - began,
        "regret": regret,
        "z": score if runs >= _FEWEST_TO_CHECK else math.nan,
    }
