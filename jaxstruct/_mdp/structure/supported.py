"""The classes that counts support, with a guarantee that holds for the whole result at once."""

from typing import NamedTuple

import numpy as np

from jaxstruct._mdp import radii
from jaxstruct._mdp.counts import Counts, unit_means


class Balls(NamedTuple):
    """Estimates and confidence radii, one row for each pair or class. Rewards are in [0, 1]."""

    samples: np.ndarray
    profile: np.ndarray  # sorted
    radius: np.ndarray
    reward: np.ndarray
    reward_radius: np.ndarray


def pair_balls(counts: Counts, delta: float) -> Balls:
    """With probability 1 − δ, every pair's sorted profile and mean reward lie in its balls."""
    visits = np.asarray(counts.visits).ravel()
    profile = (
        np.asarray(counts.transitions).reshape(visits.size, -1) / np.maximum(visits, 1)[:, None]
    )
    radius = np.asarray(radii.transition(visits, counts.n_states, delta, 2 * visits.size))
    reward_radius = np.asarray(radii.reward(visits, delta, 2 * visits.size))
    return Balls(visits, profile, radius, np.asarray(unit_means(counts)).ravel(), reward_radius)


def supported_classes(pairs: Balls, alpha: float = np.inf) -> np.ndarray:
    """Return each pair's label, or −1 if it was never visited or could be in several classes.

    Pairs go by falling count. Each joins the one class that has a member whose balls meet its own,
    or starts a class if there is none. The balls of two equivalent pairs both hold the truth, so
    they meet, and the two never get different labels. A finite `alpha` gives that up, by comparing
    only pairs whose counts are within that factor.
    """
    labels = np.full(pairs.samples.size, -1)
    for pair in np.argsort(-pairs.samples, kind="stable")[: np.count_nonzero(pairs.samples)]:
        placed = np.flatnonzero((labels >= 0) & (pairs.samples <= alpha * pairs.samples[pair]))
        own, others = (Balls(*(table[rows] for table in pairs)) for rows in (pair, placed))
        meets = abs(others.profile - own.profile).sum(-1) <= others.radius + own.radius
        meets &= abs(others.reward - own.reward) <= others.reward_radius + own.reward_radius
        found = np.unique(labels[placed[meets]])
        if found.size <= 1:
            labels[pair] = found[0] if found.size else labels.max() + 1
    return labels


def class_balls(pairs: Balls, labels: np.ndarray) -> Balls:
    """Return for each pair the count-weighted means of its class's estimates and radii.

    By the triangle inequality those radii hold whoever the members are. The narrower radius at the
    pooled count would not, since the same samples chose the members.
    """
    samples = np.bincount(labels + 1, pairs.samples)[labels + 1]

    def mean(table: np.ndarray) -> np.ndarray:
        sums = np.zeros((labels.max() + 2, *table.shape[1:]))
        np.add.at(sums, labels + 1, (table.T * pairs.samples).T)
        return (sums[labels + 1].T / np.maximum(samples, 1)).T

    return Balls(samples.astype(np.int32), *map(mean, pairs[1:]))
