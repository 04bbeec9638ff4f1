"""The random words of one run, derived with JAX's own Threefry as the manual describes."""

import jax
import numpy as np
from jax.extend.random import threefry_2x32


def words(key, first, second):
    counters = np.stack(np.broadcast_arrays(first, second)).astype(np.uint32)
    drawn = threefry_2x32(jax.random.key_data(key), counters.ravel())
    return np.asarray(drawn, np.int64).reshape(counters.shape)


def descend(key, *path):
    for index in path:
        key = jax.random.fold_in(key, index)
    return key


class EngineDice:
    def __init__(self, key, shape, clusters):
        self.key, self.shape, self.clusters = key, shape, clusters
        self.pairs = np.arange(shape[0] * shape[1]).reshape(shape[:2])

    def _per_slot(self, *path):
        return words(descend(self.key, *path), self.pairs[..., None], np.arange(self.shape[2]))

    def steps(self, horizon):
        return words(descend(self.key, 0), np.arange(horizon), 0)

    def told_profiles(self):
        return self._per_slot(2)

    def profiles(self, episode):
        return self._per_slot(1, episode, 0, *[1] * self.clusters)

    def merges(self, episode):
        key = descend(self.key, 1, episode, 0, 0)
        return lambda round_number: words(key, round_number, self.pairs.ravel())[0]

    def actions(self, episode):
        return words(descend(self.key, 1, episode, 1), *np.indices(self.shape[:2]))[0]
