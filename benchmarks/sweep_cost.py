"""What a stored, resumable sweep costs over the bare engine: two whole processes, on every core."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.common import CORES, show, side_by_side, start

STUDY = 'env = "ergodic-riverswim-25"\nlearner = "c-ucrl-known"\nhorizon = 2e5\nruns = 10_000\n'
BARE = """
import jax, jaxstruct as js
mdp = js.envs.river_swim(25, ergodic=True)
js.simulate_many(jax.random.key(0), mdp, js.c_ucrl_known(), 2e5, runs=10_000)
"""
SWEEP = ["-m", "jaxstruct", "sweep", "study.toml", "--out", "results"]


def timed(words: list[str], peaks: list[float]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.toml").write_text(STUDY)
        began, quiet = time.perf_counter(), subprocess.DEVNULL
        process = subprocess.Popen([sys.executable, *words], cwd=folder, stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(status, words)
        peaks.append(usage.ru_maxrss / 1024)
        return time.perf_counter() - began


def main() -> None:
    repeats = start(__doc__).repeats
    os.sched_setaffinity(0, CORES)
    jobs = {"simulate_many": ["-c", BARE], "jaxstruct sweep": SWEEP}
    peaks: dict[str, list[float]] = {name: [] for name in jobs}
    times = side_by_side([partial(timed, jobs[name], peaks[name]) for name in jobs], repeats)
    rows = [
        [name, f"{seconds:.1f}", f"{seconds / times[0]:.2f}", f"{max(peaks[name]):,.0f}"]
        for name, seconds in zip(jobs, times, strict=True)
    ]
    show(rows, ["Job", "Seconds", "Ratio", "Peak MB"])


if __name__ == "__main__":
    main()
