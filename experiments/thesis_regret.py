"""Figures 3.7 to 3.9 of Asadi (2022), with a narrower-radius control and the authors' tie rule."""

from pathlib import Path

import jax
from matplotlib.figure import Figure

import jaxstruct as js
from experiments.common import SETTINGS, arguments, curves, mean_and_error, report
from jaxstruct._app.plots import draw_bands

# Final regret read off the plots in H. Bourel's internship report on the same experiments, in the
# order of SETTINGS. Its four-room has another layout.
LEARNERS = {
    "ucrl2-l": (js.ucrl2_l(), [62_000, 415_000, 92_000, None]),
    "c-ucrl-known": (js.c_ucrl_known(), [17_000, 57_000, 29_000, None]),
    "c-ucrl, highest index first": (
        js.c_ucrl(highest_index_first=True),
        [24_500, 182_000, 116_000, None],
    ),
    "c-ucrl": (js.c_ucrl(), [None] * 4),
    "ucrl2-l, radii × 0.2": (js.ucrl2_l(radius_scale=0.2), [None] * 4),
}
ERGODIC = ["ergodic-riverswim-25", "ergodic-riverswim-50"]

Runs = dict[str, dict[str, js.Run]]


def regret_figure(runs: Runs, environments: list[str], path: Path) -> None:
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    for axes, env in zip(figure.subplots(1, 2), environments, strict=True):
        named = {
            f"{name} (lost true MDP: {run.left_confidence_set.mean():.0%})": run.regret
            for name, run in runs[env].items()
        }
        draw_bands(axes, curves(named, runs[env]["c-ucrl"].times[0]))
        axes.set(title=env, ylabel="regret")
        axes.legend(fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.16))
    figure.savefig(path, dpi=100)


def misclustering_figure(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2), ("bias", "ratio"), strict=True):
        for env in ERGODIC:
            run = runs[env]["c-ucrl"]
            draw_bands(axes, curves({env: getattr(run, f"misclustering_{measure}")}, run.times[0]))
        axes.set(ylabel=f"mis-clustering {measure}", ylim=0)
        axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    args = arguments(__doc__, runs=100)
    runs: Runs = {env: {} for env in SETTINGS}
    rows = []
    for column, (env, (mdp, horizon)) in enumerate(SETTINGS.items()):
        for name, (learner, published) in LEARNERS.items():
            run = runs[env][name] = js.simulate_many(
                jax.random.key(1),
                mdp,
                learner,
                horizon,
                runs=args.runs,
                coverage=True,
                misclustering=name == "c-ucrl" and env in ERGODIC,
            )
            theirs = f"{published[column]:,}" if published[column] else ""
            ours = "{:,.0f} ± {:,.0f}".format(*mean_and_error(run.regret[:, -1]))
            rows.append([env, name, theirs, ours, f"{run.left_confidence_set.mean():.0%}"])
    headers = ["Environment", "Learner", "Published", "Ours", "Lost true MDP"]
    report(args.out / "published.md", rows, headers)
    regret_figure(runs, ERGODIC, args.out / "figure-3.7.png")
    misclustering_figure(runs, args.out / "figure-3.8.png")
    regret_figure(runs, ["four-room", "riverswim-25"], args.out / "figure-3.9.png")


if __name__ == "__main__":
    main()
