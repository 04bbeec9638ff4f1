"""Check reference.toml's final regret against an independent C implementation.

Exits non-zero if a mean is more than four combined standard errors from its reference.
"""

import math
import sys

from experiments.common import arguments, mean_and_error, report, study
from jaxstruct._mdp.reference import REGRET


def main() -> None:
    out = arguments(__doc__).out
    final, rows, worst = study("reference", out).isel(time=-1), [], 0.0
    for column, env in enumerate(final["env"].values):
        for name, (_, figures) in REGRET.items():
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
