"""The final regret of `c-ucrl` against α, beside a control that only narrows UCRL2-L's radii.

Two clusters may merge only if their samples for each member are within a factor α.
best-alpha.csv is from the 100 runs of best-alpha.toml, at seed 2. The control has no α.
"""

import jaxstruct as js
from experiments.common import estimate, lost_true_mdp, parse_out, study, write_figure, write_table

CONTROL = "ucrl2-l, radii × 0.2"


def main() -> None:
    data = study("best-alpha", parse_out(__doc__))
    rows = []
    for env in data["env"].values:
        final = data.sel(env=env).isel(time=-1)
        compared = {
            ("c-ucrl", f"{alpha:g}"): final.sel(learner="c-ucrl", alpha=alpha)
            for alpha in data["alpha"].values
        }
        compared[CONTROL, ""] = final.sel(learner=CONTROL).isel(alpha=0)
        for (learner, alpha), runs in compared.items():
            row = {"env": env, "learner": learner, "alpha": alpha}
            rows.append(row | estimate(runs["regret"]) | lost_true_mdp(runs))
    write_table("best-alpha", rows)
    write_figure("best-alpha", js.plots.against(data, "alpha"))


if __name__ == "__main__":
    main()
