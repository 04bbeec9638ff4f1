"""Figures 3.7 to 3.9 of Asadi (2022), and their final regret beside the published values.

Figures 3.7 and 3.9 show regret on the RiverSwims and four-room, and Figure 3.8 how wrong the
classes of `c-ucrl` are. thesis.toml and misclustering.toml have the settings: 100 runs, at seed 1.

In thesis-regret.csv, `published` was read off the plots of H. Bourel's internship report on the
same experiments. Its four-room has another layout, so that has no value. Its row for learned
classes comes from code that orders equal counts by highest index, so it stands beside
`c-ucrl, highest index first`. With that rule we reproduce its first cell only; the others depend on
details of the merge order.
"""

from matplotlib.figure import Figure

import jaxstruct as js
from experiments.common import (
    draw_mean,
    estimate,
    lost_true_mdp,
    parse_out,
    study,
    write_figure,
    write_table,
)

PUBLISHED = {  # in the order of the environments
    "ucrl2-l": ["62000", "415000", "92000", ""],
    "c-ucrl-known": ["17000", "57000", "29000", ""],
    "c-ucrl, highest index first": ["24500", "182000", "116000", ""],
}


def main() -> None:
    out = parse_out(__doc__)
    data, rows = study("thesis", out), []
    for column, env in enumerate(data["env"].values):
        for learner in data["learner"].values:
            runs = data.sel(env=env, learner=learner).isel(time=-1)
            published = PUBLISHED[learner][column] if learner in PUBLISHED else ""
            row = {"env": env, "learner": learner, "published": published}
            rows.append(row | estimate(runs["regret"]) | lost_true_mdp(runs))
    write_table("thesis-regret", rows)
    write_figure("figure-3.7", js.plots.curves(data.isel(env=[0, 1])))
    write_figure("figure-3.9", js.plots.curves(data.isel(env=[3, 2])))

    clustered = study("misclustering", out).squeeze("learner")
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2), ("bias", "ratio"), strict=True):
        for curves in clustered[f"misclustering_{measure}"]:
            draw_mean(axes, curves["steps"], curves, curves["env"].item())
        axes.set(ylabel=f"mis-clustering {measure}", ylim=0)
    write_figure("figure-3.8", figure)


if __name__ == "__main__":
    main()
