"""`ucrl2-l`, `c-ucrl-known` and `c-ucrl` on one core, beside the sparse C program `sparse.c`."""

import argparse
import json
import statistics
import subprocess
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxstruct as js
from benchmarks.common import compile_c, seconds, show, side_by_side, start

KEY = jax.random.key(0)
ENVIRONMENTS = {  # with the horizon, and the steps in one timing
    "ergodic-riverswim-25": (js.envs.river_swim, {"n_states": 25, "ergodic": True}, 200_000, 1e7),
    "ergodic-riverswim-50": (js.envs.river_swim, {"n_states": 50, "ergodic": True}, 500_000, 1e7),
    "riverswim-25": (js.envs.river_swim, {"n_states": 25}, 500_000, 1e7),
    "four-room": (js.envs.four_room, {}, 500_000, 1e7),
    "garnet, 20 × 3": (partial(js.envs.garnet, KEY, 20, 3, 3), {}, 200_000, 1e7),
    "four-room-13": (partial(js.envs.four_room, 13), {}, 500_000, 2e6),
}
CLUSTERED = [name for name in ENVIRONMENTS if name != "riverswim-25"]
LEARNERS = {"ucrl2-l": js.ucrl2_l, "c-ucrl-known": js.c_ucrl_known, "c-ucrl": js.c_ucrl}


def as_text(*parts: np.typing.ArrayLike) -> str:
    return " ".join(f"{float(number):.9g}" for part in parts for number in np.ravel(part))


def sparse_model(mdp: js.MDP, classes: np.ndarray) -> str:
    """Return the model in the form that `sparse.c` reads."""
    profiles = js.sort_profiles(KEY, mdp)
    entries = np.stack([profiles.states, profiles.probabilities], -1).reshape(classes.size, -1)
    pairs = np.column_stack([np.ravel(classes), np.ravel(mdp.rewards), entries])
    return as_text(profiles.states.shape, mdp.start, js.solve(mdp).gain, pairs)


def run_c(command: list[object], model: str, **settings: str) -> dict[str, float]:
    words = list(map(str, command))
    return json.loads(subprocess.check_output(words, input=model, text=True, env=settings))


def speeds(env: str, name: str, programs: dict[str, Path], args: argparse.Namespace) -> list[float]:
    """Return the million steps a second of the engine, of `sparse.c` and of any yardstick."""
    make, options, horizon, steps = ENVIRONMENTS[env]
    mdp, runs, known = make(**options), int(steps // horizon), name == "c-ucrl-known"
    work = partial(js.simulate_many, KEY, mdp, LEARNERS[name](), horizon, runs=runs)
    model = sparse_model(mdp, js.exact_classes(mdp) if known else np.arange(mdp.rewards.size))
    mode = ["learn"] if name == "c-ucrl" else []
    in_c = [partial(run_c, [programs["sparse"], horizon, runs, *mode], model)]
    if args.yardstick:
        dense = as_text(mdp.rewards.shape, mdp.start, np.dstack([mdp.rewards, mdp.dense()]))
        command = [programs["cucrl"]] if mode else [programs["explore"], "ucrl2l"]
        in_c.append(partial(run_c, [*command, horizon, runs], dense, KNOWN=f"{known:d}"))

    regret, theirs = np.asarray(work().regret[:, -1]), in_c[0]()
    error = np.hypot(theirs["se"], regret.std(ddof=1) / np.sqrt(runs))
    assert abs(regret.mean() - theirs["regret"]) <= 4 * error + 1, "the programs disagree"
    clocks = [lambda call=call: steps / call()["steps_per_s"] for call in in_c]
    times = side_by_side([partial(seconds, work), *clocks], args.repeats)
    return [steps / 1e6 / time for time in times]


def main() -> None:
    args, programs = start(__doc__, LEARNERS), {}
    programs["sparse"] = compile_c(
        Path(__file__).with_name("sparse.c"), "-fno-math-errno", "-fno-trapping-math"
    )
    if args.yardstick:
        programs["explore"] = compile_c(args.yardstick / "explore.c")
        programs["cucrl"] = compile_c(args.yardstick / "cucrl.c", "-ffast-math")
    for name in args.only:
        rows, ratios = [], []
        for env in CLUSTERED if name == "c-ucrl" else list(ENVIRONMENTS)[:4]:
            ours, *theirs = speeds(env, name, programs, args)
            ratios.append([ours / speed for speed in theirs])
            rows.append([env, f"{ours:.3g}", *(f"{x:.2f}" for x in ratios[-1])])
        means = map(statistics.geometric_mean, zip(*ratios, strict=True))
        rows.append(["Geometric mean", "", *(f"{x:.2f}" for x in means)])
        show(rows, [name, "M steps/s", "× sparse.c", "× yardstick"][: len(rows[0])])


if __name__ == "__main__":
    main()
