"""Measures: functions of a finished run, and functions of its state that it records by name."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks
from jaxstruct._runtime.batch import check_results, size_in_bytes
from jaxstruct._runtime.status import Status

State = TypeVar("State")
Row = TypeVar("Row")
Record = Mapping[str, Callable[[State], ArrayLike]]
Measures = tuple[tuple[str, Callable[[State], ArrayLike]], ...]  # hashable, so it can be static


class Measure(NamedTuple):
    """A function from one run to a number, which `expected` averages."""

    read: Callable[..., ArrayLike]
    options: Mapping[str, object] = {}  # of the family's `simulate`, unless the user gives others
    censored: Callable[..., ArrayLike] | None = None  # the share of it that the horizon cut off
    is_higher_better: bool = False


def at_horizon(curve: str, **options: object) -> Measure:
    """The measure that is the last value of one of a run's curves."""
    return Measure(lambda run: attrgetter(curve)(run)[-1], {"checkpoints": 1, **options})


def checked_measures(record: Record[State] | None) -> Measures[State]:
    """Check the argument `record`."""
    if record is None:
        return ()
    if not isinstance(record, Mapping):
        raise checks.InputError(
            f"record must be a dictionary of functions of the state, not a {type(record).__name__}"
        )
    for name, function in record.items():
        if not (isinstance(name, str) and callable(function)):
            raise checks.InputError(
                f"record must map names to functions of the state, not {name!r} to {function!r}"
            )
    return tuple(sorted(record.items()))


def measured(measures: Measures[State], state: State) -> dict[str, Array]:
    """Return each measure's value in a state."""
    values = {}
    for name, function in measures:
        value = function(state)
        try:
            values[name] = jnp.asarray(value)
        except (TypeError, ValueError):
            raise checks.InputError(
                f"record[{name!r}] must return a number or an array, not a {type(value).__name__}"
            ) from None
    return values


def unless_failed(recorded: dict[str, Array], status: Array) -> dict[str, Array] | None:
    """Return what a run recorded, if anything. Its floats are NaN unless the status is OK."""

    def blanked(values: Array) -> Array:
        is_float = jnp.issubdtype(values.dtype, jnp.floating)
        return jnp.where(status == Status.OK, values, jnp.nan) if is_float else values

    return jax.tree.map(blanked, recorded) or None


def blank_rows(row: Callable[[], Row], checkpoints: int) -> Row:
    """Return zeros for a `row` at each checkpoint, unless they would pass the size limit."""
    shapes = jax.eval_shape(row)
    check_results(checkpoints * size_in_bytes(shapes))
    return jax.tree.map(lambda x: jnp.zeros((checkpoints, *x.shape), x.dtype), shapes)
