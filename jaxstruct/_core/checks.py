"""Checks users' input.

Concrete input is refused at once with an `InputError`. A traced value cannot raise, so functions
answer bad traced input with NaN or a flag.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class InputError(ValueError):
    """Bad input. The message is one line that names the cause."""


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def at_once_if_known(*trees: Any) -> contextlib.AbstractContextManager:
    """Return a context that computes now, even under `jit`, unless any of these is traced."""
    return contextlib.nullcontext() if is_traced(trees) else jax.ensure_compile_time_eval()


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """Return a static size as an int. Whole floats such as 2e5 are accepted."""
    if is_traced(value):
        raise InputError(f"{name} is a size, so it must be static: pass a Python number")
    if isinstance(value, bool) or not isinstance(value, int):
        number = np.asarray(value)
        if number.ndim or number.dtype.kind not in "iuf" or number != np.floor(number):
            raise InputError(f"{name} must be a whole number, not {value!r}")
        value = int(number) if abs(number) < 1e18 else float(number)
    if not low <= value <= high:
        raise InputError(f"{name} must be between {low:,} and {high:,}, not {value:,}")
    return int(value)


def numbers(name: str, value: Any) -> Any:
    """Return a real array, in NumPy unless it is traced."""
    if is_traced(value):
        return jnp.asarray(value)
    array = unmasked(name, value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not values of type {array.dtype}")
    return array


def unmasked(name: str, value: Any) -> np.ndarray:
    """Return an array. Refuse masked entries, whose hidden values NumPy would hand over."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} must be a rectangular array of numbers") from None
    for index, masked in _masked_arrays(value, array.ndim):
        where = [*index, *first(np.ma.getmaskarray(masked))]
        raise InputError(f"{name}{where or ''} is masked; fill in or remove masked entries first")
    return array


def _masked_arrays(value: Any, ndim: int, index: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield each array with a masked entry, and its index within nested lists."""
    if np.ma.is_masked(value):
        yield index, value
    elif isinstance(value, list | tuple) and len(index) + 1 < ndim:
        for position, item in enumerate(value):
            yield from _masked_arrays(item, ndim, (*index, position))


def floats(value: Any) -> Array:
    return jnp.asarray(value, jnp.result_type(float))


def indices(name: str, value: Any, size: int) -> Array:
    """Return int32 indices, refusing concrete ones outside 0..size−1."""
    array = numbers(name, value)
    if not is_traced(array):
        bad = ~((array >= 0) & (array < size) & (array == np.floor(array)))
        if bad.any():
            where = f"{name}{list(first(bad))}" if array.ndim else name
            raise InputError(
                f"{where} must be a whole number from 0 to {size - 1}, not {array[bad][0]}"
            )
    return jnp.asarray(array, jnp.int32)


def first(mask: np.ndarray) -> tuple[int, ...]:
    """Return the index of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def expect_shape(name: str, array: Any, shape: tuple[int | None, ...], axes: str) -> None:
    """Refuse an array of another shape. None allows any size, and `axes` names the axes."""
    try:
        chex.assert_shape(array, shape)
    except AssertionError:
        wanted = axes if None in shape else f"{axes} = {list(shape)}"
        hint = "; transpose it" if array.shape == shape[::-1] else ""
        raise InputError(
            f"{name} must have shape {wanted}, not {list(array.shape)}{hint}"
        ) from None


def expect_type(name: str, value: Any, kind: type, example: str) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {example}, not a {type(value).__name__}")
    return value


def vector(name: str, value: Any, items: str, most: int) -> Any:
    """Return a list of 1 to `most` numbers as an array. `items` says what they stand for."""
    array = numbers(name, value)
    if array.ndim != 1 or not array.size:
        raise InputError(f"{name} must be a list of numbers, not of shape {list(array.shape)}")
    within_limit(f"the number of {items}", array.size, most)
    return array


def within_limit(what: str, size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        raise InputError(f"{what} is {size:,}, past the limit of {limit:,}{advice}")


def warn_if(condition: Any, message: str) -> None:
    """Give a `RuntimeWarning` if the condition holds anywhere. If it is traced, do so when run."""

    def warn(holds: Any) -> None:
        if np.any(holds):
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    if is_traced(condition):
        jax.debug.callback(warn, condition)
    else:
        warn(condition)


class Domain(NamedTuple):
    """The values that a traced parameter may take."""

    name: str
    wording: str
    holds: Callable[[Any], Any]

    def check(self, value: Any) -> Array:
        """Refuse values outside the domain. Return floats, so that no new dtype is ever traced."""
        array = numbers(self.name, value)
        if not is_traced(array):
            bad = ~np.asarray(self.holds(array))
            if bad.any():
                raise InputError(f"{self.name} must be {self.wording}, not {array[bad][0]}")
            with np.errstate(over="ignore"):
                rounded = array.astype(jnp.result_type(float))
            rounded = np.where(abs(rounded) < np.finfo(rounded.dtype).tiny, 0, rounded)
            bad = ~np.asarray(self.holds(rounded))
            if bad.any():
                raise InputError(
                    f"{self.name} = {array[bad][0]} rounds to {rounded[bad][0]} in "
                    f"{rounded.dtype}; enable jax_enable_x64 or use a less extreme value"
                )
        return jnp.asarray(array, jnp.result_type(float))

    def scalar(self, value: Any) -> Array:
        array = self.check(value)
        if array.ndim:
            raise InputError(f"{self.name} must be one number; use jax.vmap to try several")
        return array

    def or_nan(self, value: Any) -> Array:
        """As `check`, but traced values outside the domain become NaN."""
        array = self.check(value)
        return jnp.where(self.holds(array), array, jnp.nan)


def non_negative(name: str) -> Domain:
    return Domain(name, "finite and at least 0", lambda x: (x >= 0) & (x < np.inf))


def positive(name: str) -> Domain:
    return Domain(name, "finite and above 0", lambda x: (x > 0) & (x < np.inf))


def at_least(low: int, name: str) -> Domain:
    return Domain(name, f"at least {low}", lambda x: x >= low)


def in_unit_interval(name: str) -> Domain:
    return Domain(name, "between 0 and 1", lambda x: (x >= 0) & (x <= 1))


DELTA = Domain("delta", "strictly between 0 and 1", lambda x: (x > 0) & (x < 1))
SIGMA = non_negative("sigma")
MEANS = Domain("means", "finite", lambda x: abs(x) < np.inf)
BERNOULLI_MEANS = in_unit_interval("means")
TEMPERATURE = positive("temperature")
RADIUS_SCALE = non_negative("radius_scale")
