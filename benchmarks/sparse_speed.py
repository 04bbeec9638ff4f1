"""`ucrl2-l` and `c-ucrl-known` on one core, beside the sparse C program `sparse.c`."""

import argparse
import json
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxstruct as js
from benchmarks.common import compile_c, seconds, show, side_by_side, start
from benchmarks.regret_speed import ENVIRONMENTS
from jaxstruct._io.environments import environment

STEPS = 20_000_000  # for each timing, as in the README's job


def as_text(mdp: js.MDP, classes: np.ndarray) -> str:
    """Return the model in the form that the C program reads."""
    profiles = js.sort_profiles(jax.random.key(0), mdp)
    entries = np.stack([profiles.states, profiles.probabilities], -1).reshape(classes.size, -1)
    pairs = np.column_stack([np.ravel(classes), np.ravel(mdp.rewards), entries])
    numbers = [*profiles.states.shape, mdp.start, js.solve(mdp).gain, *pairs.ravel()]
    return " ".join(f"{float(number):.9g}" for number in numbers)


def run_c(command: list[object], model: str, **settings: str) -> dict[str, float]:
    words = list(map(str, command))
    return json.loads(subprocess.check_output(words, input=model, text=True, env=settings))


def speeds(env: str, known: bool, programs: list[Path], args: argparse.Namespace) -> list[float]:
    """Return the million steps a second of the engine, and then of each C program."""
    mdp, (kind, size, horizon) = environment(env)(), ENVIRONMENTS[env]
    learner, runs = js.c_ucrl_known() if known else js.ucrl2_l(), STEPS // horizon
    work = partial(js.simulate_many, jax.random.key(0), mdp, learner, horizon, runs=runs)
    model = as_text(mdp, js.exact_classes(mdp) if known else np.arange(mdp.rewards.size))
    in_c = [partial(run_c, [programs[0], horizon, runs], model)]
    if args.yardstick:
        command = [sys.executable, args.yardstick / "mdps.py", kind if size else env, str(size)]
        model = subprocess.check_output(command if size else command[:-1], text=True)
        in_c.append(
            partial(run_c, [programs[1], "ucrl2l", horizon, runs], model, KNOWN=f"{known:d}")
        )

    regret, theirs = np.asarray(work().regret[:, -1]), in_c[0]()
    error = np.hypot(theirs["se"], regret.std() / np.sqrt(runs))
    assert abs(regret.mean() - theirs["regret"]) <= 4 * error + 1, "the programs disagree"
    clocks = [lambda call=call: STEPS / call()["steps_per_s"] for call in in_c]
    times = side_by_side([partial(seconds, work), *clocks], args.repeats)
    return [STEPS / 1e6 / time for time in times]


def main() -> None:
    args, sources = start(__doc__), [Path(__file__).with_name("sparse.c")]
    sources += [args.yardstick / "explore.c"] if args.yardstick else []
    programs, rows, ratios = list(map(compile_c, sources)), [], []
    for env in ENVIRONMENTS:
        for name in ("ucrl2-l", "c-ucrl-known"):
            ours, *theirs = speeds(env, name != "ucrl2-l", programs, args)
            ratios.append([ours / speed for speed in theirs])
            rows.append([env, name, f"{ours:.0f}", *(f"{x:.2f}" for x in ratios[-1])])
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    rows.append(["Geometric mean", "", "", *(f"{x:.2f}" for x in means)])
    show(rows, ["Environment", "Learner", "M steps/s", *(f"× {x.name}" for x in sources)])


if __name__ == "__main__":
    main()
