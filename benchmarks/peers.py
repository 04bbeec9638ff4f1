"""The same work in the libraries that users would otherwise pick, on one core.

Each peer is installed into a virtual environment of its own. That needs `python3.11` on the PATH,
because statisticalrl-learners pins a NumPy that has no build for later versions.
"""

import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxstruct as js
from benchmarks.common import output_of, seconds, show, side_by_side, start

HORIZON = 200_000


def compare(
    package: str, task: str, size: int, mdp: js.MDP, ours: Callable[[], Any], repeats: int
) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        python, model = Path(folder, "bin", "python"), Path(folder, "model.npz")
        subprocess.run(["python3.11", "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", package, "scipy"], check=True)
        np.savez(model, transitions=mdp.dense(), rewards=mdp.rewards)
        theirs = partial(
            output_of, python, Path(__file__).with_name("peer_worker.py"), task, model, size
        )
        values = f"{theirs()['value']:.6g}", f"{ours():.6g}"  # this also compiles ours
        slow, fast = side_by_side([lambda: theirs()["seconds"], partial(seconds, ours)], repeats)
    return [package, f"{slow:.3g}", f"{fast:.3g}", f"{slow / fast:,.1f}", *values]


def main() -> None:
    repeats = start(__doc__).repeats
    short, long = js.envs.river_swim(25, ergodic=True), js.envs.river_swim(1000)

    def mean_reward() -> jax.Array:
        run = js.simulate(jax.random.key(0), short, js.ucrl2(), HORIZON)
        return run.counts.reward_sums.sum() / HORIZON

    rows = [
        compare("statisticalrl-learners==2.2507", "learn", HORIZON, short, mean_reward, repeats),
        compare("pymdptoolbox==4.0b3", "solve", 10**6, long, lambda: js.solve(long).gain, repeats),
    ]
    show(rows, ["Peer", "Its seconds", "Ours", "Ratio", "Its reward per step", "Ours"])


if __name__ == "__main__":
    main()
