"""Check the newer learners' pseudo-regret, and the discounted gaps, against independent C.

Exits non-zero if a mean is more than four combined standard errors from its reference.
"""

import math
import sys
from pathlib import Path

from jax.typing import ArrayLike

from experiments.common import arguments, mean_and_error, report, study

# Means and standard errors, in the order of the environments of pseudo-regret.toml.
PSEUDO_REGRET = {
    "frontier": [(935, 5), (3029, 14), (983, 5), (325.7, 0.6), (4957, 187), (298.9, 0.4)],
    "c-frontier-known": [(142, 2), (286, 4), (147, 2), (16.7, 0.2), (1862, 142), (6.1, 0.1)],
    "optimistic-q": [
        (15812, 51),
        (40648, 142),
        (16901, 54),
        (26378, 2),
        (15722, 578),
        (18068.5, 0.1),
    ],
}
STRUCTURE = {  # in structure.toml
    "c-frontier-moves": {
        "ergodic-riverswim-25": (242, 3),
        "ergodic-riverswim-50": (463, 10),
        "riverswim-25": (262, 3),
        "queue-30": (474, 8),
        "inventory-20": (424, 3),
        "tandem-8": (404, 5),
        "four-room": (277, 1),
        "six-arms": (7014, 397),
    },
    "c-frontier-known": {
        "ergodic-riverswim-25": (177, 3),
        "ergodic-riverswim-50": (382, 6),
        "riverswim-25": (189, 4),
        "queue-30": (398, 16),
        "inventory-20": (346, 2),
        "tandem-8": (174, 2),
    },
    "c-ucrl-known": {"queue-30": (12205, 85), "inventory-20": (3537, 6), "tandem-8": (4898, 16)},
}
DISCOUNTED_GAPS = {  # in the first environment of discounted.toml
    "ucrl2-l": (41972, 234),
    "c-ucrl-known": (9915, 326),
    "frontier": (688, 4),
    "optimistic-q": (10949, 21),
}


def compared(values: ArrayLike, figure: tuple[float, float]) -> tuple[str, float]:
    mean, error = mean_and_error(values)
    score = (mean - figure[0]) / math.hypot(error, figure[1])
    return f"{mean:,.1f} ± {error:,.1f}; {figure[0]:,} ({score:+.1f})", abs(score)


def compare_structure(out: Path) -> list[tuple[str, float]]:
    final = study("structure", out)["pseudo_regret"].isel(time=-1)
    cells = {
        (env, name): compared(final.sel(env=env, learner=name), figure)
        for name, figures in STRUCTURE.items()
        for env, figure in figures.items()
    }
    rows = [
        [env, *(cells.get((env, name), [""])[0] for name in STRUCTURE)]
        for env in final["env"].values
    ]
    report(out / "structure.md", rows, ["Environment", *STRUCTURE])
    return list(cells.values())


def main() -> None:
    out = arguments(__doc__).out
    final = study("pseudo-regret", out)["pseudo_regret"].isel(time=-1)
    gaps = study("discounted", out)["discounted_gaps"].isel(time=-1, env=0)
    cells = [
        [compared(own.sel(learner=name), figures[row]) for name, figures in PSEUDO_REGRET.items()]
        for row, own in enumerate(final)
    ]
    rows = [
        [env, *(text for text, _ in own)]
        for env, own in zip(final["env"].values, cells, strict=True)
    ]
    report(out / "pseudo-regret.md", rows, ["Environment", *PSEUDO_REGRET])
    cells.append([compared(gaps.sel(learner=name), x) for name, x in DISCOUNTED_GAPS.items()])
    report(
        out / "discounted-reference.md", [[text for text, _ in cells[-1]]], list(DISCOUNTED_GAPS)
    )
    cells.append(compare_structure(out))
    if (worst := max(score for own in cells for _, score in own)) > 4:
        sys.exit(f"a mean is {worst:.1f} combined standard errors from its reference")


if __name__ == "__main__":
    main()
