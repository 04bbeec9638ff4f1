"""How often each concentration bound really fails, at one time and at any time.

coverage.csv is from 20,000 Bernoulli sequences of 1,000 samples for each true mean. Each interval
is two-sided at δ = 0.05. `fails_at_the_end` is the share of sequences whose interval lacks the true
mean after the last sample, and `fails_at_some_time` the share in which it ever does. Theorems and
lemmas are those of Asadi (2022).

Exits non-zero if a bound fails more often than it promises, beyond four standard errors.
"""

import sys
from collections.abc import Callable

import numpy as np

from experiments.common import parse_out, write_table
from jaxstruct import concentration as bounds

DELTA, STEPS, RUNS = 0.05, 1000, 20_000
CHANCES = (0.1, 0.5, 0.9)


def around(radius: Callable) -> Callable:
    return lambda mean, n: (mean - radius(n), mean + radius(n))


# Each is two-sided at δ in all, with when it promises to hold. UCRL3's interval is three tests.
INTERVALS = {
    "Chebyshev, Theorem 4": (around(lambda n: np.sqrt(0.25 / (n * DELTA))), "one time"),
    "Hoeffding, Theorem 5": (around(lambda n: bounds.fixed_time_radius(n, DELTA / 2)), "one time"),
    "KL (Chernoff, Theorem 3)": (lambda p, n: bounds.kl_interval(p, n, DELTA / 2), "one time"),
    "Laplace, Lemma 3": (around(lambda n: bounds.laplace_radius(n, DELTA / 2)), "any time"),
    "UCRL2B's": (lambda p, n: bounds.empirical_bernstein_interval(p, n, DELTA / 2), "one time"),
    "UCRL3's": (lambda p, n: bounds.bernstein_interval(p, n, DELTA / 3), "any time"),
    "UCRL3's, as printed": (
        lambda p, n: bounds.bernstein_interval(p, n, DELTA / 3, printed=True),
        "nothing",
    ),
}


def misses(interval: Callable, chance: float, successes: np.ndarray) -> np.ndarray:
    """[run, step] whether the interval lacks the true chance."""
    n = np.arange(1, STEPS + 1)
    lower, upper = interval(np.minimum(np.arange(STEPS + 1)[:, None] / n, 1), n)
    return np.asarray((chance < lower) | (chance > upper))[successes, n - 1]


def main() -> None:
    parse_out(__doc__)
    draws = np.random.default_rng(0).random((RUNS, STEPS))
    allowed = DELTA + 4 * np.sqrt(DELTA / RUNS)
    rows, holds = [], True
    for name, (interval, promise) in INTERVALS.items():
        for chance in CHANCES:
            missed = misses(interval, chance, (draws < chance).cumsum(1))
            shares = {"one time": missed[:, -1].mean(), "any time": missed.any(1).mean()}
            holds &= shares.get(promise, 0) <= allowed
            rows.append(
                {
                    "interval": name,
                    "promises": promise,
                    "true_mean": chance,
                    "fails_at_the_end": f"{shares['one time']:.2%}",
                    "fails_at_some_time": f"{shares['any time']:.2%}",
                }
            )
    write_table("coverage", rows)
    if not holds:
        sys.exit("a bound fails more often than it promises")


if __name__ == "__main__":
    main()
