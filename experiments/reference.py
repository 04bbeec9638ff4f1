"""Check reference.toml's final regret against an independent C implementation.

Exits non-zero if a mean is more than four combined standard errors from its reference.
"""

import math
import sys

from experiments.common import arguments, mean_and_error, report, study

# By learner, the mean and its standard error in each setting.
REGRET: dict[str, list] = {
    "ucrl2-l": [(61486, 284), (417866, 761), (90724, 458), (7724, 10)],
    "c-ucrl-known": [(16659, 454), (54587, 2010), (26889, 846), (1060, 4)],
    "c-ucrl-classes": [(58724, 1995), (365060, 5584), (65664, 3139), (1851, 23)],
    "c-ucrl": [(4747, 183), (61709, 3298), (52116, 823), (1129, 8)],
    "c-ucrl, weighted radius": [(61886, 2075), (395790, 4475), (125189, 4013), (6288, 57)],
    "ucrl2-l, radii × 0.2": [(4230, 32), (30986, 199), (5238, 42), (786, 2)],
    "psrl": [(7106, 974), (33035, 3294), (1969, 35), (345, 2)],
    "psrl, growth 0.25": [(1953, 508), None, (1609, 44), (298, 3)],
    "c-psrl-known": [(459, 21), (2063, 94), (690, 40), (23, 2)],
}


def main() -> None:
    out = arguments(__doc__).out
    final, rows, worst = study("reference", out).isel(time=-1), [], 0.0
    for column, env in enumerate(final["env"].values):
        for name, figures in REGRET.items():
            if figures[column] is None:
                continue
            expected, expected_error = figures[column]
            rows.append([env, name, f"{expected:,} ± {expected_error:,}"])
            for regret in final["regret"].sel(env=env, learner=name):
                mean, error = mean_and_error(regret)
                score = (mean - expected) / math.hypot(error, expected_error)
                worst = max(worst, abs(score))
                rows[-1].append(f"{mean:,.0f} ± {error:,.0f} ({score:+.1f})")
            lost = float(final["left_confidence_set"].sel(env=env, learner=name).mean(skipna=False))
            rows[-1].append("-" if math.isnan(lost) else f"{lost:.0%}")
    headers = ["Environment", "Learner", "Reference", "Ours (z)", "Relabelled (z)", "Lost true MDP"]
    report(out / "reference.md", rows, headers)
    if worst > 4:
        sys.exit(f"a mean is {worst:.1f} combined standard errors from its reference")


if __name__ == "__main__":
    main()
