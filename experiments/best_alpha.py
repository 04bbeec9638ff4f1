"""The regret of c-ucrl against α on the four environments, with the narrower-radius control."""

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxstruct as js
from experiments.common import SETTINGS, arguments, mean_and_error, report

ALPHAS = (1, 1.5, 2, 3, 4, 8, 16, 64)


def main() -> None:
    args = arguments(__doc__, runs=100)
    learners = {f"α = {alpha}": js.c_ucrl(alpha=alpha) for alpha in ALPHAS}
    learners["ucrl2-l, radii × 0.2"] = js.ucrl2_l(radius_scale=0.2)
    figure, columns = Figure(figsize=(12, 3.2), layout="constrained"), []
    for axes, (env, (mdp, horizon)) in zip(figure.subplots(1, 4), SETTINGS.items(), strict=True):
        runs = [
            js.simulate_many(
                jax.random.key(2),
                mdp,
                learner,
                horizon,
                runs=args.runs,
                checkpoints=1,
                coverage=True,
            )
            for learner in learners.values()
        ]
        means, errors = np.array([mean_and_error(run.regret) for run in runs]).T
        cells = [
            f"{mean:,.0f} ± {error:,.0f} ({run.left_confidence_set.mean():.0%})"
            for mean, error, run in zip(means, errors, runs, strict=True)
        ]
        best = means[:-1].argmin()
        cells[best] = f"**{cells[best]}**"
        columns.append(cells)
        axes.errorbar(ALPHAS, means[:-1], 1.96 * errors[:-1], fmt="o-", label="c-ucrl")
        axes.axhline(means[-1], color="C1", label="ucrl2-l, radii × 0.2")
        axes.set(title=env, xlabel="α", xscale="log", ylim=0)
    figure.axes[0].set_ylabel("final regret")
    figure.axes[0].legend()
    figure.savefig(args.out / "best-alpha.png", dpi=100)
    report(
        args.out / "best-alpha.md",
        [list(row) for row in zip(learners, *columns, strict=True)],
        ["", *SETTINGS],
    )


if __name__ == "__main__":
    main()
