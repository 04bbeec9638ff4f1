"""Regret on the hard families between its bounds, and the adversary's second instance.

Exits non-zero if a mean lies outside its bounds.
"""

import sys

import jax

from experiments.common import arguments, mean_and_error, report, study
from jaxstruct import bandits, lower_bounds

ARMS, HORIZON, RUNS = 5, 10_000, 1000


def main() -> None:
    out, rows, holds = arguments(__doc__).out, [], True
    for name, subject in (("hard-bandit", "policy"), ("hard-mdp", "learner")):
        data = study(name, out, bounds=True).isel(time=-1).squeeze().mean("best", skipna=False)
        for label in data[subject].values:
            for horizon in data["horizon"].values:
                cell = data.sel({subject: label, "horizon": horizon})
                mean, error = mean_and_error(cell["pseudo_regret"])
                low, high = cell["lower_bound"].item(), cell["upper_bound"].item()
                holds &= low <= mean and not mean > high
                upper = f"{high:,.0f}" if high > 0 else "none"
                rows.append(
                    [
                        name,
                        label,
                        f"{horizon:,}",
                        f"{low:,.1f}",
                        f"{mean:,.1f} ± {error:.1f}",
                        upper,
                    ]
                )
    report(
        out / "hard.md",
        rows,
        ["Family", "Algorithm", "T", "Lower bound", "Mean pseudo-regret", "Upper bound"],
    )

    key, first = jax.random.key(0), bandits.hard_first(ARMS, HORIZON)
    played = bandits.simulate_many(key, first, bandits.ucb(), HORIZON, runs=RUNS)
    second = bandits.adversary(first, played.pulls)
    fooled = bandits.simulate_many(key, second, bandits.ucb(), HORIZON, runs=RUNS)
    regrets = [float(run.pseudo_regret[:, -1].mean()) for run in (played, fooled)]
    least = float(lower_bounds.bandit_minimax_regret(HORIZON, n_arms=ARMS))
    print(
        f"UCB on the two instances: {regrets[0]:.1f} and {regrets[1]:.1f}; the bound is {least:.1f}"
    )
    if not holds or max(regrets) < least:
        sys.exit("a mean regret lies outside its bounds")


if __name__ == "__main__":
    main()
