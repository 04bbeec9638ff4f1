"""Reads a pandas or polars frame as a table of samples or of summaries."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxstruct._colme import limits
from jaxstruct._colme.estimation.tables import Log, Measurements, Table, Trials
from jaxstruct._core import InputError, checks, names

if TYPE_CHECKING:
    import pandas

_LARGEST = 1e150  # so that a square is finite
_MOST_TRIALS = 1e12


class Columns(NamedTuple):
    """The names of the columns that hold a long table's numbers."""

    value: Hashable = None
    standard_error: Hashable = None
    successes: Hashable = None
    trials: Hashable = None

    def given(self, spelt: Callable[[str], str] = str) -> dict[str, Hashable]:
        """Return the columns that are named, by role. Refuse a set that is no kind of table."""
        given = {role: name for role, name in self._asdict().items() if name is not None}
        if [*given] not in ([], ["value"], ["value", "standard_error"], ["successes", "trials"]):
            value, error, successes, trials = map(spelt, self._fields)
            raise InputError(
                f"give {value}, or {value} and {error}, or {successes} and {trials}; "
                f"not {' and '.join(map(spelt, given))}"
            )
        return given

    def table(
        self,
        agents: "pandas.Index",
        owners: np.ndarray,
        numbers: Sequence[np.ndarray],
        place: Callable[[int], str],
    ) -> Table:
        """Build the table from the given columns' numbers. `place` names a row for an error."""

        def expect(holds: np.ndarray, column: int, wording: str) -> None:
            if (is_bad := ~holds & ~np.isnan(numbers[0])).any():
                row, name = int(is_bad.argmax()), [*self.given().values()][column]
                found = numbers[column][row]
                shown = "missing" if np.isnan(found) else f"{found:g}"
                raise InputError(f"{place(row)}: {name!r} must be {wording}, but is {shown}")

        expect(abs(numbers[0]) < _LARGEST, 0, "between ±1e150")
        if self.trials is not None:
            successes, trials = numbers
            is_count = (trials % 1 == 0) & (trials >= 0) & (trials <= _MOST_TRIALS)
            expect(is_count, 1, "a whole number from 0 to 1e12")
            is_count = (successes % 1 == 0) & (successes >= 0) & (successes <= trials)
            expect(is_count, 0, f"a whole number from 0 to {self.trials!r}")
            return Trials.of(agents, owners, successes, trials)
        if self.standard_error is not None:
            values, errors = numbers
            expect((errors > 1 / _LARGEST) & (errors < _LARGEST), 1, "above 0 and below 1e150")
            return Measurements.of(agents, owners, values, errors)
        return Log.of(agents, owners, numbers[0])


def read_frame(table: object, agent: Hashable | list[Hashable], columns: Columns) -> Table:
    """Read a long table, or if no column is named one with a column for each agent."""
    given = columns.given()
    if (agent is None) != (not given):
        raise InputError("give both agent and value, or neither if each column is an agent")
    keys = agent if isinstance(agent, list) else [agent]
    frame = _as_pandas(table, [*keys, *given.values()] if given else None)
    checks.within_limit("the number of samples", len(frame) if given else frame.size, limits.ROWS)
    if not given:
        return _read_wide(frame)
    for name in keys:
        _expect_column(frame, name, frame.index.names)
    for name in given.values():
        _expect_column(frame, name, [])
    groups = frame.groupby(keys, sort=True, observed=True)
    owners = groups.ngroup().to_numpy(np.int32, na_value=-1)
    if (is_nameless := owners < 0).any():
        raise InputError(
            f"row {frame.index[is_nameless.argmax()]} has no {agent}; drop it, or fill it in"
        )
    numbers = [_numbers(frame[name]) for name in given.values()]
    return columns.table(groups.size().index, owners, numbers, lambda i: f"row {frame.index[i]}")


def _as_pandas(table: object, wanted: list[Hashable] | None) -> "pandas.DataFrame":
    """Convert a table. Of a polars frame, only the wanted columns' cells are read."""
    import pandas

    polars = sys.modules.get("polars")
    if polars and isinstance(table, polars.DataFrame | polars.LazyFrame):
        known = table.collect_schema().names()
        for name in set(wanted or []).difference(known):
            raise names.unknown("column", str(name), known[:50])
        chosen = table.lazy().select(polars.selectors.by_name([*{*wanted}] if wanted else known))
        table = {column.name: column.to_numpy() for column in chosen.collect()}
    try:
        return pandas.DataFrame(table)
    except (TypeError, ValueError):
        raise InputError(f"table must be a DataFrame, not a {type(table).__name__}") from None


def _read_wide(frame: "pandas.DataFrame") -> Log:
    if frame.columns.has_duplicates:
        raise InputError(f"two agents are named {frame.columns[frame.columns.duplicated()][0]!r}")
    places, agents = frame.columns.factorize(sort=True, use_na_sentinel=False)
    hint = "; for a table with a row for each sample, give agent and value"
    values = [_numbers(column, hint) for _, column in frame.items()]
    agents = agents.rename(frame.columns.name or "agent") if agents.nlevels == 1 else agents
    return Log.of(agents, np.repeat(places, len(frame)), np.concatenate([[], *values]))


def _expect_column(frame: "pandas.DataFrame", name: Hashable, levels: list[Hashable]) -> None:
    if not isinstance(name, Hashable):
        raise InputError(f"give a column by its name, not as a {type(name).__name__}")
    found = [*frame.columns].count(name) or [*levels].count(name)
    if found > 1:
        raise InputError(f"the table has {found} columns named {name!r}")
    if not found:
        raise names.unknown("column", str(name), [str(x) for x in frame.columns[:50]])


def _numbers(column: "pandas.Series", hint: str = "") -> np.ndarray:
    import pandas

    if column.dtype.kind in "cmM":
        raise InputError(f"the column {column.name!r} holds {column.dtype}, not real numbers{hint}")
    values = pandas.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if (bad := ~(abs(values) < _LARGEST) & column.notna().to_numpy()).any():
        raise InputError(
            f"{column.iloc[bad.argmax()]!r} in row {column.index[bad.argmax()]} of "
            f"{column.name!r} is not a number between ±1e150{hint}"
        )
    return values


def sigma_by_agent(sigma: object, agents: "pandas.Index") -> np.ndarray | None:
    """Return None, one number or [agent] numbers. Several must be labelled by agent."""
    import pandas

    if sigma is None:
        return None
    if isinstance(sigma, Mapping | pandas.Series):
        given = pandas.Series(sigma)
        if given.index.has_duplicates:
            raise InputError("sigma names an agent twice")
        if (lacking := ~agents.isin(given.index)).any():
            raise InputError(f"sigma has no value for the agent {agents[lacking.argmax()]!r}")
        return on_host(checks.SIGMA, given.reindex(agents).to_numpy())
    if (array := on_host(checks.SIGMA, sigma)).ndim:
        raise InputError("to give each agent a sigma, use a dictionary or a Series, by agent")
    return array


def on_host(domain: checks.Domain, value: object) -> np.ndarray:
    """As `domain.check`, but the numbers stay in NumPy and in double precision."""
    array = np.asarray(checks.numbers(domain.name, value), float)
    if (is_bad := ~domain.test(array)).any():
        raise InputError(f"{domain.name} must be {domain.wording}, not {array[is_bad][0]}")
    return array
