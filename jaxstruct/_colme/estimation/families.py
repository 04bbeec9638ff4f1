"""Chooses the likelihood of a log of samples, and the range in which its means can lie."""

import numpy as np
from scipy import special

from jaxstruct._colme.estimation.tables import Log, Moments
from jaxstruct._stats.likelihoods import BINOMIAL, GAMMA, NORMAL, POISSON, Likelihood

_STRAY_SHARE = 0.02  # of the agents, whose samples a likelihood may rule out
_FEWEST_AGENTS = 5  # among which one can be told from the rest
_FEWEST_SAMPLES = 20  # that show a table to have no negative mean
_STEEPEST = 5.0  # slope; a steeper one comes from a skewed noise far from 0


def ruled_out(family: Likelihood, log: Log) -> np.ndarray:
    """Return which samples the likelihood cannot give."""
    if family is BINOMIAL:
        return (log.values != 0) & (log.values != 1)
    if family is GAMMA:
        return log.values <= 0
    return log.values < family.limits[0]


def strays(family: Likelihood, log: Log) -> np.ndarray:
    """Return which agents have a sample that the likelihood cannot give."""
    return np.bincount(log.owners[ruled_out(family, log)], minlength=len(log.agents)) > 0


def _suits_most(family: Likelihood, log: Log) -> bool:
    agents = np.count_nonzero(log.moments.counts)
    allowed = max(_STRAY_SHARE * agents, 1) if agents >= _FEWEST_AGENTS else 0
    return bool(strays(family, log).sum() <= allowed)


def choose_family(log: Log) -> Likelihood:
    """Choose by the kind of the values, unless the variances surely grow otherwise with the means.

    A few agents with impossible values, such as a code for a missing one, do not change the choice.
    """
    values, moments = log.values, log.moments
    if _suits_most(BINOMIAL, log):
        others = values[ruled_out(BINOMIAL, log)]
        may_be_counts = np.isin(others, (2, 3)).all() and np.mean(values == 1) < 0.2
        if not others.size or (np.count_nonzero(values == 1) > others.size and not may_be_counts):
            return BINOMIAL
    usable = (moments.squares > 0) & (moments.means > 0)
    if not (_suits_most(POISSON, log) and usable.any()):
        return NORMAL
    varied = Moments(*(x[usable] for x in moments))
    is_whole = np.mean(log.totals(values % 1 != 0)[usable] > 0) <= _STRAY_SHARE
    typical_variances = varied.variances / chi_square_quantile(varied.freedom, 0.5) * varied.freedom
    power = 0
    if is_whole and 2 / 3 < np.median(typical_variances / varied.means) < 3 / 2:
        power = 1
    elif np.median(typical_variances / varied.means**2) > 0.3**2 and _is_skewed(log, usable):
        power = 2
    slope, error = _variance_slope(varied)
    if abs(slope - power) > 2 * error and slope < _STEEPEST:
        power = int(np.clip(round(slope), 0, 2))
    if power == 2 and _suits_most(GAMMA, log):
        return GAMMA
    return POISSON if power else NORMAL


def _is_skewed(log: Log, usable: np.ndarray) -> bool:
    """Whether the agents' samples are, on average, skewed to the right by two standard errors."""
    counts, means, squares = log.moments
    scores = log.values - means[log.owners]
    scores /= np.sqrt(np.where(usable, squares, np.inf))[log.owners]
    skewness = (np.sqrt(counts) * log.totals(scores * scores * scores))[usable]
    n = counts[usable]
    variances = 6 * (n - 2) / ((n + 1) * (n + 3))  # for normal samples
    return bool(skewness.sum() > 2 * np.sqrt(variances.sum()) + 1e-6)


def _variance_slope(moments: Moments) -> tuple[float, float]:
    """Regress the log variances on the log means. Return the slope and its standard error.

    Both are clipped at their 5% and 95% quantiles, so that no agent decides the slope.
    """
    if (agents := len(moments.counts)) < _FEWEST_AGENTS:
        return 0.0, np.inf
    bias, noise = log_variance_moments(moments.freedom)
    weights, outer = 1 / (noise + 0.2), max(agents // 20, 1)
    x, y = (
        np.clip(z, *np.sort(z)[[outer, -1 - outer]])
        for z in (np.log(moments.means), np.log(moments.variances) - bias)
    )
    x, y = (z - np.average(z, weights=weights) for z in (x, y))
    if (leverage := weights @ x**2) < 1e-24:
        return 0.0, np.inf
    slope = weights @ (x * y) / leverage
    return slope, np.sqrt(weights @ (y - slope * x) ** 2 / (agents - 2) / leverage)


def log_variance_moments(freedom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of ln(s² / σ²), for normal samples."""
    return special.digamma(freedom / 2) - np.log(freedom / 2), special.polygamma(1, freedom / 2)


def chi_square_quantile(freedom: np.ndarray, level: float) -> np.ndarray:
    distinct, places = np.unique(freedom, return_inverse=True)  # since it is slow to compute
    return special.chdtri(distinct, 1 - level)[places]


def possible_range(family: Likelihood, log: Log) -> tuple[float, float]:
    """Return the family's limits, or narrower ones that the samples show.

    Many samples that are never negative have no negative mean. An extreme value that many agents
    share is the end of a scale, as five stars are.
    """
    low, high = family.limits
    least, most = log.values.min(), log.values.max()
    if least >= 0 and log.values.size >= _FEWEST_SAMPLES:
        low = 0.0

    def ends_scale(value: float) -> bool:
        owners = log.owners[log.values == value]
        is_common = owners.size >= max(log.values.size / 100, _FEWEST_SAMPLES)
        return is_common and np.unique(owners).size >= _FEWEST_AGENTS

    if family is NORMAL and log.moments.squares.any():
        return least if ends_scale(least) else low, most if ends_scale(most) else high
    return low, high
