"""The three kinds of table that `fit` takes, as flat NumPy arrays, and how to hold samples out."""

import abc
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxstruct._colme import limits
from jaxstruct._core import InputError, checks

if TYPE_CHECKING:
    import pandas

FOLDS = 5


class Moments(NamedTuple):
    """By agent. The mean of an agent with no sample is NaN."""

    counts: np.ndarray
    means: np.ndarray
    squares: np.ndarray  # the sums of squared deviations

    @property
    def freedom(self) -> np.ndarray:
        return np.maximum(self.counts - 1, 0)

    @property
    def variances(self) -> np.ndarray:
        """The samples' variances; 0 without two samples."""
        return self.squares / np.maximum(self.freedom, 1)

    def over_counts(self, values: np.ndarray) -> np.ndarray:
        return values / np.where(self.counts > 0, self.counts, 1)


@dataclass(frozen=True)
class Table(abc.ABC):
    agents: "pandas.Index"

    @functools.cached_property
    def moments(self) -> Moments:
        return self._moments()

    @abc.abstractmethod
    def _moments(self) -> Moments: ...

    @abc.abstractmethod
    def splits(self) -> Iterator[tuple["Table", Moments]]:
        """Yield, for each fifth of the samples, the table without it and its own moments."""

    def name_of(self, agent: int) -> str:
        return repr(self.agents[agent : agent + 1].tolist()[0])

    @property
    def can_be_split(self) -> bool:
        return bool(self.moments.freedom.any())


@dataclass(frozen=True)
class Log(Table):
    """A row for each sample."""

    owners: np.ndarray  # the agent of each sample, by number
    values: np.ndarray  # an agent's own are in the order of their arrival

    @staticmethod
    def of(agents: "pandas.Index", owners: np.ndarray, values: np.ndarray) -> "Log":
        """Drop the missing values."""
        present = _expect_samples(agents, ~np.isnan(values))
        return Log(agents, owners.astype(np.int32), values).subset(present)

    def subset(self, chosen: np.ndarray) -> "Log":
        return self if chosen.all() else Log(self.agents, self.owners[chosen], self.values[chosen])

    def totals(self, values: np.ndarray | None = None) -> np.ndarray:
        """Sum a number of each sample by agent, or count the samples."""
        return np.bincount(self.owners, values, len(self.agents))

    def _moments(self) -> Moments:
        counts, least = self.totals(), np.full(len(self.agents), np.inf)
        np.minimum.at(least, self.owners, self.values)  # taken out first, to keep the digits
        own = self.values - least[self.owners]
        means = self.totals(own) / np.where(counts, counts, np.nan)
        own -= means[self.owners]
        return Moments(counts, least + means, self.totals(np.square(own, out=own)))

    def _ranks(self, order: np.ndarray) -> np.ndarray:
        """Return each sample's place among its agent's, given an order that is by agent first."""
        counts, ranks = self.moments.counts, np.empty(order.size, np.int32)
        ranks[order] = np.arange(order.size) - np.repeat(counts.cumsum() - counts, counts)
        return ranks

    def shuffled_ranks(self, seed: int) -> np.ndarray:
        """Number each agent's samples at random, in a way that ignores the order of the rows."""
        order = np.argsort(self.values)
        order = order[np.argsort(self.owners[order], kind="stable")]
        keys = np.random.default_rng(seed).random(order.size) / 2 + self.owners[order]
        return self._ranks(order[np.argsort(keys)])

    def splits(self) -> Iterator[tuple[Table, Moments]]:
        folds = ((self.shuffled_ranks(0) + self.owners) % FOLDS).astype(np.int8)
        folds[(self.moments.counts < 2)[self.owners]] = -1
        for fold in range(FOLDS):
            if (is_held := folds == fold).any():
                yield self.subset(~is_held), self.subset(is_held).moments

    def by_step(self, steps: int) -> np.ndarray:
        """Return [step, agent] samples. An agent's come first, and NaN follows them."""
        size = steps * len(self.agents)
        checks.within_limit("agents × the most samples of one", size, limits.SAMPLES)
        table = np.full((steps, len(self.agents)), np.nan)
        table[self._ranks(np.argsort(self.owners, kind="stable")), self.owners] = self.values
        return table


@dataclass(frozen=True)
class Trials(Table):
    """Each agent's numbers of successes and of trials."""

    successes: np.ndarray
    trials: np.ndarray

    @staticmethod
    def of(
        agents: "pandas.Index", owners: np.ndarray, successes: np.ndarray, trials: np.ndarray
    ) -> "Trials":
        """Add up each agent's rows, but for those whose successes are missing."""
        present = _expect_samples(agents, ~np.isnan(successes) & (trials > 0))
        sums = (np.bincount(owners[present], x[present], len(agents)) for x in (successes, trials))
        return Trials(agents, *(x.astype(np.int64) for x in sums))

    def _moments(self) -> Moments:
        means = self.successes / np.where(self.trials, self.trials, np.nan)
        return Moments(self.trials, means, np.nan_to_num(self.successes * (1 - means)))

    def splits(self) -> Iterator[tuple[Table, Moments]]:
        """Put each trial in a fold at random."""
        rng, chances = np.random.default_rng(0), [1 / FOLDS] * FOLDS
        successes = rng.multinomial(self.successes, chances).T
        trials = successes + rng.multinomial(self.trials - self.successes, chances).T
        for held_successes, held_trials in zip(successes, trials, strict=True):
            kept = Trials(self.agents, self.successes - held_successes, self.trials - held_trials)
            if kept.trials.any():
                yield kept, Trials(self.agents, held_successes, held_trials).moments


@dataclass(frozen=True)
class Measurements(Table):
    """Means with known standard errors. Each is worth `counts` samples of deviation `sigma`."""

    counts: np.ndarray
    means: np.ndarray
    sigma: np.ndarray

    @staticmethod
    def of(
        agents: "pandas.Index", owners: np.ndarray, values: np.ndarray, errors: np.ndarray
    ) -> "Measurements":
        """Average each agent's rows by their precision, but for those whose value is missing."""
        present = _expect_samples(agents, ~np.isnan(values))
        rows, precisions = Log(agents, owners[present], values[present]), errors[present] ** -2.0
        counts = rows.totals()
        totals = np.where(counts, rows.totals(precisions), np.nan)
        means = rows.totals(precisions / totals[rows.owners] * rows.values)
        sigma = np.sqrt(counts / totals)
        return Measurements(
            agents,
            counts,
            np.where(counts, means, np.nan),
            np.where(counts, sigma, np.nanmax(sigma)),
        )

    def _moments(self) -> Moments:
        return Moments(self.counts, self.means, np.zeros(len(self.agents)))

    @property
    def can_be_split(self) -> bool:
        return True

    def splits(self) -> Iterator[tuple[Table, Moments]]:
        """Draw five independent normal means whose average is the given one."""
        noise = np.random.default_rng(0).normal(size=(FOLDS, len(self.agents)))
        held_counts = self.counts / FOLDS
        errors = self.sigma * np.sqrt(FOLDS / np.maximum(self.counts, 1))
        for gap in errors * (noise - noise.mean(0)):
            kept = self.counts - held_counts, self.means - gap / (FOLDS - 1)
            held = Measurements(self.agents, held_counts, self.means + gap, self.sigma)
            yield Measurements(self.agents, *kept, self.sigma), held.moments


def _expect_samples(agents: "pandas.Index", present: np.ndarray) -> np.ndarray:
    checks.within_limit("the number of agents", len(agents), limits.AGENTS)
    if not present.any():
        raise InputError("the table holds no sample")
    return present
