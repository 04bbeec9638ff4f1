"""How often each concentration bound really fails, at one time and at any time.

Exits non-zero if a bound fails more often than it promises, beyond four standard errors.
"""

import sys
from collections.abc import Callable

import numpy as np

from experiments.common import arguments, report
from jaxstruct import concentration as bounds

DELTA, STEPS = 0.05, 1000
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
    args = arguments(__doc__, runs=20_000)
    draws = np.random.default_rng(0).random((args.runs, STEPS))
    allowed, rows, holds = DELTA + 4 * np.sqrt(DELTA / args.runs), [], True
    for name, (interval, promise) in INTERVALS.items():
        missed = [misses(interval, chance, (draws < chance).cumsum(1)) for chance in CHANCES]
        shares = {
            "one time": [m[:, -1].mean() for m in missed],
            "any time": [m.any(1).mean() for m in missed],
        }
        holds &= max(shares.get(promise, [0])) <= allowed
        rows.append(
            [name, promise, *(" / ".join(f"{x:.2%}" for x in own) for own in shares.values())]
        )
    report(
        args.out / "coverage.md",
        rows,
        ["Interval", "Promises", f"Fails at n = {STEPS:,}", "Fails at some n"],
    )
    if not holds:
        sys.exit("a bound fails more often than it promises")


if __name__ == "__main__":
    main()
