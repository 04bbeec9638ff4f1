"""Regret on the hard instances of Li (2020), between its lower and upper bounds.

hard-families.csv is for bandits with five arms and two-state MDPs with five actions, at the gap
that the lower bound prescribes for each horizon. Each arm or action is the best in turn, for 200
runs, and a run's pseudo-regret is averaged over those five choices. `upper_bound` is empty where
the algorithm has none.

hard-adversary.csv has UCB's pseudo-regret in 1,000 runs of 10⁴ steps: on the first Gaussian
instance of the minimax proof, and on the second, which the adversary builds from those plays. The
worse of the two must reach `minimax_bound`.

Exits non-zero if a mean lies outside its bounds.
"""

import sys
from pathlib import Path

import jax

from experiments.common import estimate, parse_out, study, write_table
from jaxstruct import bandits, lower_bounds

ARMS, HORIZON, RUNS = 5, 10_000, 1000


def families(out: Path) -> bool:
    rows, holds = [], True
    for name, subject in (("hard-bandit", "policy"), ("hard-mdp", "learner")):
        data = study(name, out, bounds=True).isel(time=-1).squeeze().mean("best", skipna=False)
        for algorithm in data[subject].values:
            for horizon in data["horizon"].values:
                runs = data.sel({subject: algorithm, "horizon": horizon})
                mean = runs["pseudo_regret"].mean(skipna=False).item()
                low, high = runs["lower_bound"].item(), runs["upper_bound"].item()
                holds &= low <= mean and not mean > high
                rows.append(
                    {
                        "family": name,
                        "algorithm": algorithm,
                        "horizon": horizon,
                        "lower_bound": f"{low:.1f}",
                        **estimate(runs["pseudo_regret"], decimals=1),
                        "upper_bound": f"{high:.0f}" if high > 0 else "",
                    }
                )
    write_table("hard-families", rows)
    return holds


def adversary() -> bool:
    key, first = jax.random.key(0), bandits.hard_first(ARMS, HORIZON)
    played = bandits.simulate_many(key, first, bandits.ucb(), HORIZON, runs=RUNS)
    second = bandits.adversary(first, played.pulls)
    fooled = bandits.simulate_many(key, second, bandits.ucb(), HORIZON, runs=RUNS)
    regrets = {"first": played.pseudo_regret[:, -1], "second": fooled.pseudo_regret[:, -1]}
    least = float(lower_bounds.bandit_minimax_regret(HORIZON, n_arms=ARMS))
    rows = [
        {"instance": name, **estimate(own, decimals=1), "minimax_bound": f"{least:.1f}"}
        for name, own in regrets.items()
    ]
    write_table("hard-adversary", rows)
    return max(own.mean() for own in regrets.values()) >= least


def main() -> None:
    if not all([families(parse_out(__doc__)), adversary()]):
        sys.exit("a mean regret lies outside its bounds")


if __name__ == "__main__":
    main()
