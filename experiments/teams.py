"""Teams beside an independent C program, and against their size and their communication.

Exits non-zero if a mean is more than four combined standard errors from its reference.
"""

import math
import sys
from pathlib import Path

import numpy as np
import xarray

import jaxstruct as js
from experiments.common import arguments, mean_and_error, report

REFERENCE = {  # by member, number of types and sharing: the mean and its standard error
    ("ucrl2-l", 1, "none"): (286_814, 1_125),
    ("ucrl2-l", 1, "all"): (58_984, 279),
    ("c-ucrl-known", 1, "all"): (26_969, 973),
    ("frontier", 1, "all"): (1_077, 9),
    ("frontier", 2, "none"): (7_202, 31),
    ("frontier", 2, "all"): (99_102, 8_570),
    ("frontier", 2, "oracle"): (2_015, 12),
    ("frontier", 2, "learned"): (2_746, 19),
    ("frontier", 8, "learned"): (7_289, 34),
}
RIVER = {"env": "ergodic-riverswim-25", "member": "frontier", "horizon": 50_000}


def row(name: str, data: xarray.Dataset) -> list[str]:
    final = data["pseudo_regret"].isel(time=-1)
    tail = (f"{x:,.0f}" for x in np.quantile(final, [0.5, 0.95, 1]))
    talk = (f"{data[x].mean():,.0f}" for x in ("rounds", "numbers_sent"))
    return [name, "{:,.0f} ± {:,.0f}".format(*mean_and_error(final)), " / ".join(tail), *talk]


def reference(out: Path, runs: int) -> float:
    rows, worst = [], 0.0
    for (member, types, sharing), (expected, its_error) in REFERENCE.items():
        study = RIVER | {"member": member, "types": types, "sharing": sharing, "runs": runs}
        data = js.sweep(study, out / "teams" / f"{member}-{types}-{sharing}")
        mean, error = mean_and_error(data["pseudo_regret"].isel(time=-1))
        score = (mean - expected) / math.hypot(error, its_error)
        rows.append([*row(f"{member}, {types}, {sharing}", data), f"{expected:,} ({score:+.1f})"])
        worst = max(worst, abs(score))
    sharings = ["none", "oracle", "learned"]
    study = RIVER | {"env": "six-arms", "types": 2, "sharing": sharings, "horizon": 100_000}
    data = js.sweep(study | {"runs": runs}, out / "teams" / "six-arms")
    rows += [[*row(f"SixArms: frontier, 2, {x}", data.sel(sharing=x)), ""] for x in sharings]
    headers = ["Members, types, sharing", "Mean", "Median / 95th / worst", "Rounds", "Numbers sent"]
    report(out / "teams.md", rows, [*headers, "Reference (z)"])
    return worst


def figures(out: Path, runs: int) -> None:
    study = RIVER | {"horizon": 20_000, "types": 2, "runs": runs}
    sizes = {"agents": [2, 4, 8, 16], "sharing": ["none", "oracle", "learned"]}
    data = js.sweep(study | sizes, out / "teams" / "size")
    js.plots.against(data, "agents", measure="pseudo_regret").savefig(
        out / "team-size.png", dpi=100
    )
    periods = {"period": [30, 100, 300, 1000, 3000, 20_000], "sharing": ["oracle", "learned"]}
    data = js.sweep(study | periods, out / "teams" / "period")
    figure = js.plots.against(data, "numbers_sent", measure="pseudo_regret")
    figure.savefig(out / "team-messages.png", dpi=100)


def main() -> None:
    args = arguments(__doc__, runs=100)
    worst = reference(args.out, args.runs)
    figures(args.out, args.runs // 5)
    if worst > 4:
        sys.exit(f"a mean is {worst:.1f} combined standard errors from its reference")


if __name__ == "__main__":
    main()
