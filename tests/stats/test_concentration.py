import functools

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

from jaxstruct import concentration as bounds

INTERVALS = [bounds.kl_interval, bounds.bernstein_interval, bounds.empirical_bernstein_interval]
MEANS, COUNTS = np.array([[0], [0.5], [1]]), np.array([0, 1, 10])


@pytest.mark.parametrize("interval", INTERVALS)
def test_intervals_hold_the_frequency_at_the_edges(interval):
    lower, upper = map(np.asarray, jax.jit(interval)(MEANS, COUNTS, 0.05))
    assert ((lower >= 0) & (lower <= MEANS) & (upper >= MEANS) & (upper <= 1)).all()
    assert (lower[:, 0].max(), upper[:, 0].min()) == (0, 1)
    assert (upper > lower).all()
    assert np.isnan(jax.jit(interval)(MEANS, COUNTS, 1.5)).all()


def test_interval_ends_are_the_roots_of_their_tests():
    means, n, delta = np.array([0, 0.05, 0.3, 0.8]), 200, 0.01
    level = 1.12 * np.log(np.log(1.12 * n) * np.log(1.12**2 * n) / delta / np.log(1.12) ** 2) / n
    b = np.sqrt(2 * (1 + 1 / n) * np.log(np.sqrt(n + 1) / delta) / n)

    def kl(p, q):
        return special.rel_entr([p, 1 - p], [q, 1 - q]).sum() - np.log(1 / delta) / n

    def ucrl3(p, q, printed=False):
        proxy = q * (1 - q) if printed and q > max(p, 0.5) else (0.5 - q) / np.log(1 / q - 1)
        return abs(q - p) - min(np.sqrt(2 * q * (1 - q) * level) + level / 3, b * np.sqrt(proxy))

    printed = [functools.partial(f, printed=True) for f in (bounds.bernstein_interval, ucrl3)]
    for interval, test in ((bounds.kl_interval, kl), (bounds.bernstein_interval, ucrl3), printed):
        for p, lower, upper in zip(means, *jax.jit(interval)(means, n, delta), strict=True):
            excess = functools.partial(test, p)
            assert upper == pytest.approx(optimize.brentq(excess, p + 1e-9, 1 - 1e-9), abs=3e-5)
            assert lower == pytest.approx(p and optimize.brentq(excess, 1e-9, p), abs=3e-5)


def test_tail_bounds_have_their_values_and_lie_above_the_exact_tails():
    for bound, value, exact in [
        (bounds.markov(4, mean=1), 0.25, stats.expon.sf(4)),
        (bounds.chebyshev(2, variance=1), 0.25, 2 * stats.norm.sf(2)),
        (
            bounds.chernoff(3, lambda x: -np.log(1 - x), [0.5, 2 / 3]),
            3 / np.e**2,
            stats.expon.sf(3),
        ),
        (bounds.sub_gaussian(1, 16, sigma=2), np.exp(-2), stats.norm.sf(2)),
        (bounds.hoeffding(0.1, 100), np.exp(-2), stats.binom.sf(59, 100, 0.5)),
        (bounds.union([0.1, 0.2]), 0.3, 1 - 0.9 * 0.8),
    ]:
        assert exact < bound == pytest.approx(value, rel=1e-5)
    assert bounds.markov(0.5, mean=1) == 1
    with pytest.raises(ValueError, match="epsilon must be"):
        bounds.chebyshev(0, 1)


def test_only_the_laplace_radius_holds_uniformly_over_time():
    n = np.arange(1, 5001)
    errors = np.random.default_rng(0).normal(size=(1000, n.size)).cumsum(1) / n
    fixed, uniform = (
        np.asarray(f(n, 0.1, sigma=1)) for f in (bounds.fixed_time_radius, bounds.laplace_radius)
    )
    assert (errors[:, -1] > fixed[-1]).mean() < 0.1 < (errors > fixed).any(1).mean()
    assert 0.01 < (errors > uniform).any(1).mean() < 0.1
    assert uniform[3] == pytest.approx(np.sqrt(2 * 1.25 * np.log(5**0.5 / 0.1) / 4))
