"""The James–Stein estimator, for NumPy or JAX arrays."""

from jaxstruct._stats.likelihoods import Floats
from jaxstruct._stats.mixtures import Means, Posterior


def _residuals(means: Means, between: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each agent's precision, the weighted mean, and the weighted squared residuals."""
    precision = means.has_samples / (means.noise + between)
    total = precision.sum()
    centre = (precision * means.values).sum() / (total + (total == 0))
    return precision, centre, precision * (means.values - centre) ** 2


def improved(between: Floats, means: Means) -> Floats:
    """Take one step towards the variance between the true means, as Morris (1983) estimates it.

    That is the A ≥ 0 at which Q = Σ (x − x̄)² / (v + A) equals k − 1. This is Newton's step on
    1 / Q, which is exact where the variances v are equal.
    """
    xp = means.values.__array_namespace__()
    precision, _, squares = _residuals(means, between)
    total, slope = squares.sum(), (precision * squares).sum()
    freedom = xp.maximum(means.has_samples.sum() - 1, 1)
    step = total / xp.where(slope > 0, slope, 1) * (total / freedom - 1)
    return xp.where(slope > 0, xp.maximum(between + step, 0), 0)


def posterior(between: Floats, means: Means) -> Posterior:
    """Move each mean towards x̄ by the share min(1, (k − 3) / Q · v / (v + A)).

    With equal variances that is the positive-part estimator of Efron and Morris (1975). Otherwise,
    for A > 0, it is that of Morris (1983). The posterior variance allows for the error in x̄, and
    takes A to be one standard error above its estimate.
    """
    xp, is_known = means.values.__array_namespace__(), means.has_samples
    precision, centre, squares = _residuals(means, between)
    freedom = xp.maximum(is_known.sum() - 3, 0)
    factor = freedom / xp.maximum(squares.sum(), xp.maximum(freedom, 1))
    pull = xp.where(is_known, factor * means.noise * precision, 1)

    total = precision.sum()
    wide = between + xp.sqrt(2 / ((precision / total) ** 2).sum()) / total
    variance = means.noise * (1 - factor * means.noise / (means.noise + wide)) + pull / total
    variance = xp.where(is_known, xp.minimum(variance, means.noise), wide + 1 / total)
    return Posterior(pull * centre + (1 - pull) * means.values, variance)
