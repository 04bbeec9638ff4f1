"""Check the newer learners, and the discounted gaps, against an independent C program.

- reference-pseudo-regret.csv: the final pseudo-regret in pseudo-regret.toml, from 300 runs.
- reference-structure.csv: the same for learned moves, and for the `-known` learners told classes
  of transitions alone, in structure.toml, from 200 runs of 10⁵ steps.
- reference-discounted.csv: the sum of discounted gaps in the first environment of discounted.toml.

Exits non-zero if a mean is more than four combined standard errors from its reference.
"""

from pathlib import Path

import xarray

import jaxstruct as js
from experiments.common import (
    Reference,
    References,
    Row,
    estimate,
    parse_out,
    settings,
    study,
    write_table,
)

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


def compared(
    final: xarray.DataArray, figures: dict[str, dict[str, Reference]], references: References
) -> list[Row]:
    """A row for each of the `figures`, which are by learner and then by environment."""
    rows = []
    for learner, by_env in figures.items():
        for env, figure in by_env.items():
            values = final.sel(env=env, learner=learner)
            row = {"env": env, "learner": learner} | estimate(values, decimals=1)
            rows.append(row | references.compare(values, figure))
    return rows


def discounted_gaps(out: Path, references: References) -> list[Row]:
    env = "ergodic-riverswim-25"
    checked = settings("discounted") | {"env": env, "learner": list(DISCOUNTED_GAPS)}
    final = js.sweep(checked, out / "discounted-reference")["discounted_gaps"].isel(time=-1)
    figures = {learner: {env: figure} for learner, figure in DISCOUNTED_GAPS.items()}
    return compared(final, figures, references)


def main() -> None:
    out, references = parse_out(__doc__), References()

    final = study("pseudo-regret", out)["pseudo_regret"].isel(time=-1)
    envs = final["env"].values
    figures = {name: dict(zip(envs, own, strict=True)) for name, own in PSEUDO_REGRET.items()}
    write_table("reference-pseudo-regret", compared(final, figures, references))

    final = study("structure", out)["pseudo_regret"].isel(time=-1)
    write_table("reference-structure", compared(final, STRUCTURE, references))

    write_table("reference-discounted", discounted_gaps(out, references))
    references.exit_if_far()


if __name__ == "__main__":
    main()
