"""A log of samples from many agents, as flat NumPy arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstruct._colme import limits
from jaxstruct._colme.local import moderated_variances
from jaxstruct._core import InputError, checks, names


class Moments(NamedTuple):
    """By agent. The mean of an agent with no sample is NaN."""

    counts: np.ndarray
    means: np.ndarray
    squares: np.ndarray

    @property
    def freedom(self) -> np.ndarray:
        return np.maximum(self.counts - 1, 0)

    def sigmas(self) -> np.ndarray:
        if not self.freedom.any():
            raise InputError("no agent has two samples, so sigma cannot be estimated; give it")
        return np.sqrt(moderated_variances(self.squares, self.freedom))


class Log(NamedTuple):
    agents: Any  # a pandas Index
    owners: np.ndarray  # the agent of each sample, by number
    values: np.ndarray  # an agent's own are in the order of their arrival

    @staticmethod
    def of(agents: Any, owners: np.ndarray, values: np.ndarray) -> "Log":
        """Drop the missing values, and refuse a log that is too large or has none left."""
        checks.within_limit("the number of agents", len(agents), limits.AGENTS)
        if not (present := ~np.isnan(values)).any():
            raise InputError("the table holds no sample")
        return Log(agents, owners.astype(np.int32), values).subset(present)

    def subset(self, chosen: np.ndarray) -> "Log":
        return self if chosen.all() else Log(self.agents, self.owners[chosen], self.values[chosen])

    def moments(self) -> Moments:
        size = len(self.agents)
        counts, least = np.bincount(self.owners, minlength=size), np.full(size, np.inf)
        np.minimum.at(least, self.owners, self.values)  # taken out first, to keep the digits
        own = self.values - least[self.owners]
        means = np.bincount(self.owners, own, size) / np.where(counts, counts, np.nan)
        own -= means[self.owners]
        return Moments(
            counts, least + means, np.bincount(self.owners, np.square(own, out=own), size)
        )

    def ranks(self, order: np.ndarray) -> np.ndarray:
        """Return each sample's place among its agent's, given an order that is by agent first."""
        counts, ranks = np.bincount(self.owners), np.empty(order.size, np.int32)
        ranks[order] = np.arange(order.size) - np.repeat(counts.cumsum() - counts, counts)
        return ranks

    def table(self, steps: int) -> np.ndarray:
        """Return [step, agent] samples. An agent's come first, and NaN follows them."""
        checks.within_limit(
            "agents × the most samples of one", steps * len(self.agents), limits.SAMPLES
        )
        table = np.full((steps, len(self.agents)), np.nan)
        table[self.ranks(np.argsort(self.owners, kind="stable")), self.owners] = self.values
        return table


def read_frame(table: Any, agent: Any, value: Any) -> Log:
    """Read a long table, or with neither `agent` nor `value` one with a column for each agent."""
    import pandas

    try:
        frame = pandas.DataFrame(table)
    except (TypeError, ValueError):
        raise InputError(f"table must be a DataFrame, not a {type(table).__name__}") from None
    if (agent is None) != (value is None):
        raise InputError("give both agent and value, or neither if each column is an agent")
    checks.within_limit(
        "the number of samples", frame.size if agent is None else len(frame), limits.ROWS
    )
    if agent is None:
        return _read_wide(frame)
    keys = agent if isinstance(agent, list) else [agent]
    for name in (*keys, value):
        _expect_column(frame, name, frame.index.names if name is not value else [])
    groups = frame.groupby(keys, sort=True, observed=True)
    owners = groups.ngroup().to_numpy(float, na_value=np.nan)
    if (is_nameless := ~(owners >= 0)).any():
        raise InputError(
            f"row {frame.index[is_nameless.argmax()]} has no {agent}; drop it, or fill it in"
        )
    return Log.of(groups.size().index, owners, _numbers(frame[value]))


def _read_wide(frame: Any) -> Log:
    if frame.columns.has_duplicates:
        raise InputError(f"two agents are named {frame.columns[frame.columns.duplicated()][0]!r}")
    places, agents = frame.columns.factorize(sort=True, use_na_sentinel=False)
    hint = "; for a table with a row for each sample, give agent and value"
    values = [_numbers(column, hint) for _, column in frame.items()]
    agents = agents.rename(frame.columns.name or "agent") if agents.nlevels == 1 else agents
    return Log.of(agents, np.repeat(places, len(frame)), np.concatenate([[], *values]))


def _expect_column(frame: Any, name: Any, levels: list[Any]) -> None:
    found = [*frame.columns].count(name) or [*levels].count(name)
    if found > 1:
        raise InputError(f"the table has {found} columns named {name!r}")
    if not found:
        raise names.unknown("column", str(name), [str(x) for x in frame.columns[:50]])


def _numbers(column: Any, hint: str = "") -> np.ndarray:
    import pandas

    if column.dtype.kind in "cmM":
        raise InputError(f"the column {column.name!r} holds {column.dtype}, not real numbers{hint}")
    values = pandas.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if (bad := ~(abs(values) < 1e150) & column.notna().to_numpy()).any():
        raise InputError(
            f"{column.iloc[bad.argmax()]!r} in row {column.index[bad.argmax()]} of "
            f"{column.name!r} is not a number between ±1e150{hint}"
        )
    return values


def sigma_by_agent(sigma: Any, agents: Any) -> Any:
    """Return None, one number or [agent] numbers. Several must be labelled by agent."""
    import pandas

    if isinstance(sigma, Mapping | pandas.Series):
        given = pandas.Series(sigma)
        if given.index.has_duplicates:
            raise InputError("sigma names an agent twice")
        if (lacking := ~agents.isin(given.index)).any():
            raise InputError(f"sigma has no value for the agent {agents[lacking.argmax()]!r}")
        sigma = given.reindex(agents).to_numpy()
    elif np.ndim(sigma):
        raise InputError("to give each agent a sigma, use a dictionary or a Series, by agent")
    if sigma is not None:
        checks.SIGMA.check(sigma)
    return None if sigma is None else np.asarray(sigma, float)
