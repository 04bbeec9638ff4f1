"""Teams of 8 on one core beside `explore.c`, and the time of a step as a team that shares grows."""

import subprocess
import sys
from functools import partial

import jax

import jaxstruct as js
from benchmarks.common import compile_c, seconds, show, side_by_side, start
from benchmarks.sparse_speed import run_c

HORIZON, AGENTS = 50_000, 8
SHARINGS = ("none", "all", "oracle", "learned")  # in the C program's order
TEAMS = [  # our learner, the C program's, the number of types and the sharing
    (js.ucrl2_l, "ucrl2l", 1, "all"),
    (js.ucrl2_l, "ucrl2l", 1, "none"),
    (js.c_ucrl_known, "ucrl2l", 1, "all"),
    (js.frontier, "frontier", 1, "all"),
    (js.frontier, "frontier", 2, "learned"),
]


def main() -> None:
    args, rows = start(__doc__), []
    river = js.envs.river_swim(25, ergodic=True)
    team = partial(js.teams.simulate_many, jax.random.key(0), horizon=HORIZON)
    if args.yardstick:
        program = compile_c(args.yardstick / "explore.c")
        model = subprocess.check_output(
            [sys.executable, args.yardstick / "mdps.py", "ergodic", "25"], text=True
        )
    for make, theirs, types, sharing in TEAMS if args.yardstick else ():
        runs = 4 if make is js.frontier else 30
        work = partial(
            team, js.teams.swapped(river, types), make(), agents=AGENTS, sharing=sharing, runs=runs
        )
        settings = {"AGENTS": AGENTS, "TYPES": types, "SHARE": SHARINGS.index(sharing)}
        settings = {name: str(x) for name, x in settings.items()} | {
            "KNOWN": f"{bool(make().told()):d}"
        }
        in_c, steps = (
            partial(run_c, [program, theirs, HORIZON, runs], model, **settings),
            AGENTS * HORIZON * runs,
        )
        work()  # compile
        clocks = [
            partial(seconds, work),
            lambda call=in_c, steps=steps: steps / call()["steps_per_s"],
        ]
        ours, other = side_by_side(clocks, args.repeats)
        rows.append(
            [make.__name__, f"{types}", sharing, f"{steps / 1e6 / ours:.1f}", f"{other / ours:.2f}"]
        )
    if rows:
        show(rows, ["Members", "Types", "Sharing", "M steps/s", "× explore.c"])

    sizes, rows = (8, 16, 32, 64), []
    for make, runs in ((js.ucrl2_l, 10), (js.frontier, 1)):
        works = [
            partial(team, river, make(), agents=size, sharing="all", runs=runs) for size in sizes
        ]
        for work in works:
            work()
        times = side_by_side([partial(seconds, work) for work in works], args.repeats)
        rows.append([make.__name__, *(f"{time / times[0]:.1f}" for time in times)])
    show(rows, ["Members", *(f"Time with {size}" for size in sizes)])


if __name__ == "__main__":
    main()
