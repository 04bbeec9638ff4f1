"""The James–Stein estimator and collaborative regression in plain NumPy."""

import numpy as np
from scipy import optimize


def morris(x, v):
    """Morris (1983), for means x with the variances v, if they scatter more than those explain."""
    k = len(x)

    def centre(a):
        return np.average(x, weights=1 / (v + a))

    def fixed_point(a):
        return np.average(k / (k - 1) * (x - centre(a)) ** 2 - v, weights=1 / (v + a)) - a

    a = optimize.brentq(fixed_point, 0, 10 * x.var(), xtol=1e-14)
    return x - (k - 3) / (k - 1) * v / (v + a) * (x - centre(a))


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
