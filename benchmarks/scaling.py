"""Time and peak memory on one core as the job grows, each in a process of its own."""

import json
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp

import jaxstruct as js
from benchmarks.common import seconds, show, side_by_side, start

GROWTH = [
    "ergodic-riverswim-100 --horizon 1e6 --runs 10",
    "ergodic-riverswim-100 --horizon 1e7 --runs 10",
    "ergodic-riverswim-100 --horizon 1e6 --runs 100",
    "ergodic-riverswim-1000 --horizon 1e6 --runs 10",
]
JOBS = [
    *(
        f"regret {job.replace(' ', f' {name} ', 1)}"
        for name in ("ucrl2-l", "c-ucrl-known")
        for job in GROWTH
    ),
    *(
        f"regret ergodic-riverswim-{size} c-ucrl --horizon 1e6 --runs 1"
        for size in (100, 300, 1000)
    ),
    *(
        f"colme c-colme --agents {size} --means 0,1 --sigma 2 --horizon 2000 --runs 1"
        for size in ("1e4", "1e5")
    ),
    *(
        f"colme b-colme --agents {size} --means 0,1 --sigma 2 --horizon 2000 --runs 1"
        for size in ("1e4", "1e5")
    ),
]
_REPORT_PEAK = "import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"


def with_peak(program: str) -> tuple[str, str]:
    """What a Python program prints, and its peak memory."""
    done = subprocess.run(
        [sys.executable, "-c", f"{program}\n{_REPORT_PEAK}"],
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    printed, peak = done.stdout.splitlines()
    return printed, f"{int(peak) / 1024:,.0f}"


def sweep_nanoseconds(states: int, repeats: int) -> float:
    """One EVI sweep, per entry of the [S, A, W] table."""
    mdp, sweeps = js.envs.random_mdp(jax.random.key(0), states, 2), 2_000_000 // states
    # All mass stays on a cycle, so that EVI never converges and makes exactly that many sweeps.
    cycle = jnp.roll(jnp.arange(states), 1)[:, None, None]
    zero = jnp.zeros_like(mdp.rewards)
    confidence = js.L1Set(
        successors=mdp.successors.at[..., :1].set(cycle),
        probabilities=jnp.zeros_like(mdp.probabilities).at[..., 0].set(1),
        radius=zero,
        rewards=mdp.rewards,
        reward_radius=zero,
    )
    plan = jax.jit(partial(js.evi, tolerance=0.0, max_sweeps=sweeps))
    work = partial(plan, jax.random.key(0), confidence, zero[:, 0])
    assert work().sweeps == sweeps
    return side_by_side([partial(seconds, work)], repeats)[0] * 1e9 / sweeps / mdp.successors.size


def main() -> None:
    args, rows = start(__doc__), []
    for job in JOBS:
        printed, peak = with_peak(
            f"from jaxstruct._cli.main import run; run({[*job.split(), '--json']})"
        )
        report = json.loads(printed)
        (entry,) = (report.get("learners") or report["variants"]).values()
        rows.append([f"`{job}`", f"{entry['seconds']:.2f}", peak])
    printed, peak = with_peak(
        "import time, jaxstruct as js; began = time.perf_counter()\n"
        "js.exact_classes(js.envs.four_room(100)).block_until_ready()\n"
        "print(f'{time.perf_counter() - began:.2f}')"
    )
    rows.append(["`exact_classes(four_room(100))`, with compilation", printed, peak])
    show(rows, ["Job", "Seconds", "Peak MB"])
    sizes = (100, 1000, 10_000)
    show(
        [["ns per entry", *(f"{sweep_nanoseconds(size, args.repeats):.1f}" for size in sizes)]],
        ["EVI sweep, S =", *map(str, sizes)],
    )


if __name__ == "__main__":
    main()
