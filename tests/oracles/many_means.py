"""Empirical Bayes and collaborative regression in plain NumPy, one component or agent at a time."""

import numpy as np
from scipy import stats


def posterior_means(x, v, k):
    """Return the posterior means under a prior of k Gaussians, and its BIC."""
    centres = np.quantile(x, (np.arange(k) + 0.5) / k)
    spreads, shares = np.full(k, x.var() / k**2), np.full(k, 1 / k)
    for _ in range(200):
        joint = shares[:, None] * stats.norm.pdf(x, centres[:, None], np.sqrt(spreads[:, None] + v))
        member, estimates = joint / joint.sum(0) + 1e-300, 0
        for j in range(k):
            total = spreads[j] + v
            estimates += member[j] * (spreads[j] * x + v * centres[j]) / total
            shares[j], centres[j] = member[j].mean(), np.average(x, weights=member[j] / total)
            spreads[j] = max(0, np.average((x - centres[j]) ** 2 - v, weights=member[j] / total**2))
    return estimates, (3 * k - 1) * np.log(x.size) - 2 * np.log(joint.sum(0)).sum()


def shrunk(table, sizes):
    """Estimate the means of the columns of a table with gaps."""
    n, x = (~np.isnan(table)).sum(0), np.nanmean(table, 0)
    squares = np.nansum((table - x) ** 2, 0)
    v = (squares + 50 * squares.sum() / (n - 1).sum()) / (n + 49) / n
    estimates, bic = map(np.array, zip(*(posterior_means(x, v, k) for k in sizes), strict=True))
    return np.average(estimates, 0, np.exp((bic.min() - bic) / 2))


def regression(features, responses, sigma, delta, ridge, bound):
    """Yield each step's coefficients, and each agent's remaining peers."""
    _, size, d = features.shape
    gram, moment, penalty = np.zeros((size, d, d)), np.zeros((size, d)), ridge * np.eye(d)
    kept, last = [set(range(size)) - {a} for a in range(size)], list(range(size))
    heard = [{} for _ in range(size)]
    for xs, ys in zip(features, responses, strict=True):
        for a in np.flatnonzero(~np.isnan(ys)):
            gram[a] += np.outer(xs[a], xs[a])
            moment[a] += xs[a] * ys[a]
        inverse = np.linalg.inv(gram + penalty)
        own = np.einsum("aij,aj->ai", inverse, moment)
        volume = np.sqrt(np.linalg.det(gram + penalty) / ridge**d)
        beta = sigma * np.sqrt(2 * np.log(volume * size / delta)) + np.sqrt(ridge) * bound
        for a in (a for a in range(size) if kept[a]):
            b = last[a] = min(kept[a], key=lambda b: (b - last[a] - 1) % size)
            heard[a][b], gap = (gram[b].copy(), moment[b].copy()), own[a] - own[b]
            if gap @ np.linalg.inv(inverse[a] + inverse[b]) @ gap > beta[a] ** 2 + beta[b] ** 2:
                kept[a].remove(b)
                del heard[a][b]
        sums = [[(gram[a] + penalty, moment[a]), *heard[a].values()] for a in range(size)]
        yield [np.linalg.solve(*map(sum, zip(*x, strict=True))) for x in sums], kept
