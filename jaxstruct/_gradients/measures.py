"""Turns a measure, which is a Python function of a run, into a small program."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike

from jaxstruct._core import InputError, PyTree, floats, static
from jaxstruct._core.identity import identity
from jaxstruct._runtime.measures import Measure


@dataclasses.dataclass(frozen=True)
class _Program:
    identity: str
    jaxpr: Jaxpr = dataclasses.field(compare=False)


class TracedMeasure(PyTree):
    """A measure as it is now. It maps a run to its value, and to the share that was censored.

    JAX's caches know a function by its address, so they would compile the whole simulation again
    for each new lambda, and miss a change in a variable that a function reads. Two of these are
    equal if they compute the same.
    """

    constants: list[Array]
    program: _Program = static(None)

    def __call__(self, run: object) -> tuple[Array, Array | None]:
        leaves = *self.constants, *jax.tree.leaves(run)
        value, *censored = jax.core.eval_jaxpr(self.program.jaxpr, (), *leaves)
        return value, censored[0] if censored else None


def traced(measure: Measure, shapes: object, needs: Mapping[str, str]) -> TracedMeasure:
    """Trace a measure on the shapes of a run. `needs` is as in `ForGradients`."""

    def read(run: object) -> list[Array]:
        run = _with_absent_fields(run, needs)
        return [_number(x, run) for x in (measure.read, measure.censored) if x is not None]

    closed = jax.make_jaxpr(read)(shapes)

    def with_constants(constants: list[Array], run: object) -> list[Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *jax.tree.leaves(run))

    # The arrays that the measure refers to become arguments, since they may be traced.
    constants = [jnp.asarray(x) for x in closed.consts]
    program = jax.make_jaxpr(with_constants)(constants, shapes)
    return TracedMeasure(constants=constants, program=_Program(identity(program), program.jaxpr))


def _number(function: Callable[..., ArrayLike], run: object) -> Array:
    try:
        value = function(run)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            "JAX traces the measure, so it must use jax.numpy, and jnp.where in place of if"
        ) from error
    if isinstance(value, _Absent):
        value.refuse()
    if not isinstance(value, (Array, np.ndarray, np.generic, int, float)):
        raise InputError(f"the measure must return one number, not a {type(value).__name__}")
    if jnp.iscomplexobj(value):
        raise InputError("the measure must return a real number, not a complex one")
    if shape := jnp.shape(value):
        raise InputError(
            f"the measure must return one number for a run, not an array of shape {list(shape)}; "
            "take an entry or a mean, as in run.regret[-1]"
        )
    return floats(value)


class _Absent(PyTree):
    """Stands for a field that a run did not record. None would pass for false, or for unequal."""

    message: str = static("")

    def refuse(self, *_: object) -> NoReturn:
        raise InputError(self.message)

    __getattr__ = __getitem__ = __bool__ = __eq__ = __ne__ = __neg__ = __invert__ = __abs__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __and__ = __rand__ = __or__ = __ror__ = __pow__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = refuse
    __truediv__ = __rtruediv__ = __array__ = refuse


def _with_absent_fields(run: object, needs: Mapping[str, str]) -> object:
    def is_blank(value: object) -> bool:
        return value is None or (isinstance(value, dict) and not value)

    def marked(path: jax.tree_util.KeyPath, value: object) -> object:
        name = jax.tree_util.keystr(path).lstrip(".")
        if is_blank(value) and name in needs:
            return _Absent(message=f"the measure reads run.{name}, which needs {needs[name]}")
        return value

    return jax.tree.map_with_path(marked, run, is_leaf=is_blank)
