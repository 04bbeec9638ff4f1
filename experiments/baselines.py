"""The field's optimistic learners beside their published regret.

baselines.csv has the final regret of 200 runs of 10⁵ steps on RiverSwim-6, with a reward of 0.05 on
the left. `low` and `high` are a 95% bootstrap interval for the mean. `published` is from a table in
H. Bourel's work, and `gap` is our mean's distance from it. That table has "a Bernstein UCRL2",
which stands beside `ucrl2b`, and an early UCRL3.

The early UCRL3's code is not available, but its authors' later code differs from ours in two ways
that could explain that gap. It never grows its support, as in the row `ucrl3, minimal support`. It
also narrows the interval of a move that has only ever had one outcome, as LEFT has here. The
published value lies between that code's results with and without this second rule, which
benchmarks/peers.py measures.
"""

import jaxstruct as js
from experiments.common import parse_out, study, write_table

PUBLISHED = {  # the value, and the ± that is printed with it
    "ucrl2": (37_556, 1_184),
    "kl-ucrl": (5_229, 210),
    "ucrl2b": (5_114, 139),
    "ucrl2-l": (2_287, 104),
    "ucrl3": (1_367, 61),
    "ucrl3, minimal support": (1_367, 61),
}


def main() -> None:
    summary = js.summarize(study("baselines", parse_out(__doc__))).droplevel("env")
    rows = []
    for learner, (published, margin) in PUBLISHED.items():
        ours = summary.loc[learner]
        rows.append(
            {
                "learner": learner,
                "published": published,
                "published_margin": margin,
                **{column: f"{ours[column]:.0f}" for column in ("mean", "low", "high")},
                "gap": f"{ours['mean'] / published - 1:+.0%}",
            }
        )
    write_table("baselines", rows)


if __name__ == "__main__":
    main()
