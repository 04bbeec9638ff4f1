"""Figures 3.7 to 3.9 of Asadi (2022), and thesis.toml's final regret beside the published."""

from matplotlib.figure import Figure

import jaxstruct as js
from experiments.common import arguments, draw_means, mean_and_error, report, study

# Final regret read off the plots in H. Bourel's internship report on the same experiments, in the
# order of the environments. Its four-room has another layout.
PUBLISHED = {
    "ucrl2-l": ["62,000", "415,000", "92,000", ""],
    "c-ucrl-known": ["17,000", "57,000", "29,000", ""],
    "c-ucrl, highest index first": ["24,500", "182,000", "116,000", ""],
}


def main() -> None:
    out = arguments(__doc__).out
    data, rows = study("thesis", out), []
    for column, env in enumerate(data["env"].values):
        for name in data["learner"].values:
            final = data.sel(env=env, learner=name).isel(time=-1)
            theirs = PUBLISHED[name][column] if name in PUBLISHED else ""
            ours = "{:,.0f} ± {:,.0f}".format(*mean_and_error(final["regret"]))
            rows.append(
                [env, name, theirs, ours, f"{final['left_confidence_set'].mean().item():.0%}"]
            )
    headers = ["Environment", "Learner", "Published", "Ours", "Lost true MDP"]
    report(out / "published.md", rows, headers)
    js.plots.curves(data.isel(env=[0, 1])).savefig(out / "figure-3.7.png", dpi=100)
    js.plots.curves(data.isel(env=[3, 2])).savefig(out / "figure-3.9.png", dpi=100)

    clustered = study("misclustering", out).squeeze("learner")
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2), ("bias", "ratio"), strict=True):
        draw_means(axes, clustered[f"misclustering_{measure}"])
        axes.set(ylabel=f"mis-clustering {measure}", ylim=0)
        axes.legend()
    figure.savefig(out / "figure-3.8.png", dpi=100)


if __name__ == "__main__":
    main()
