"""Check final regret against an independent C implementation, with and without relabelling.

Exits non-zero if a mean is more than four combined standard errors from its reference.
"""

import math
import sys

import jax

import jaxstruct as js
from experiments.common import SETTINGS, arguments, mean_and_error, report

# Means and standard errors at δ = 0.05 and α = 4, relabelled, in the order of SETTINGS.
REFERENCE = {
    "ucrl2-l": (js.ucrl2_l(), [(61486, 284), (417866, 761), (90724, 458), (7724, 10)]),
    "c-ucrl-known": (js.c_ucrl_known(), [(16659, 454), (54587, 2010), (26889, 846), (1060, 4)]),
    "c-ucrl-classes": (
        js.c_ucrl_classes(),
        [(58724, 1995), (365060, 5584), (65664, 3139), (1851, 23)],
    ),
    "c-ucrl": (js.c_ucrl(), [(4747, 183), (61709, 3298), (52116, 823), (1129, 8)]),
    "c-ucrl, weighted radius": (
        js.c_ucrl(weighted=True, weighted_clustering=True),
        [(61886, 2075), (395790, 4475), (125189, 4013), (6288, 57)],
    ),
    "ucrl2-l, radii × 0.2": (
        js.ucrl2_l(radius_scale=0.2),
        [(4230, 32), (30986, 199), (5238, 42), (786, 2)],
    ),
}


def main() -> None:
    args = arguments(__doc__, runs=200)
    rows, worst = [], 0.0
    for column, (env, (mdp, horizon)) in enumerate(SETTINGS.items()):
        for name, (learner, figures) in REFERENCE.items():
            expected, expected_error = figures[column]
            cells, lost = [], 0.0
            for relabel in (False, True):
                run = js.simulate_many(
                    jax.random.key(0),
                    mdp,
                    learner,
                    horizon,
                    runs=args.runs,
                    relabel=relabel,
                    coverage=True,
                )
                mean, error = mean_and_error(run.regret[:, -1])
                score = (mean - expected) / math.hypot(error, expected_error)
                worst = max(worst, abs(score))
                lost += float(run.left_confidence_set.mean()) / 2
                cells.append(f"{mean:,.0f} ± {error:,.0f} ({score:+.1f})")
            rows.append([env, name, f"{expected:,} ± {expected_error:,}", *cells, f"{lost:.0%}"])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    headers = ["Environment", "Learner", "Reference", "Ours (z)", "Relabelled (z)", "Lost true MDP"]
    report(args.out / "reference.md", rows, headers)
    if worst > 4:
        sys.exit(f"a mean is {worst:.1f} combined standard errors from its reference")


if __name__ == "__main__":
    main()
