"""Presents the algorithms and states that were pickled before 0.3.0 as today's."""

from typing import Self

import jax.numpy as jnp

from jaxstruct._colme.algorithms.shrinkage import JamesStein, Mixture
from jaxstruct._colme.builtin import Alone, BuiltIn, Knowledge
from jaxstruct._colme.local import Local
from jaxstruct._colme.protocol import Algorithm


class Shrinkage:
    """It was both `james_stein` and `mixture`, and becomes one of them."""

    def __setstate__(self, fields: dict[str, object]) -> None:
        kind = JamesStein if fields.pop("sizes") == (1,) else Mixture
        vars(self).update(fields)
        object.__setattr__(self, "__class__", kind)


class _Memory:
    """The priors that `Shrinkage` had fitted. They are fitted again, from the local means."""

    def __new__(cls, *parts: object) -> Self:
        return super().__new__(cls)


Fit = Prior = _Memory


def current_algorithm(algorithm: Algorithm) -> Algorithm:
    """`local()` was an instance of the base class."""
    is_old = type(algorithm) is Algorithm and vars(algorithm)
    return Alone(**vars(algorithm)) if is_old else algorithm


def current_fields(fields: dict[str, object]) -> dict[str, object]:
    """Return the fields of a `State`. The local means were among them, and not in the memory."""
    local, algorithm, shared = fields.pop("local", None), fields["algorithm"], fields["memory"]
    if not (isinstance(local, Local) and isinstance(algorithm, Algorithm)):
        return fields
    arrivals = local.counts if local.counts.ndim else None
    if arrivals is None:
        local = local._replace(counts=jnp.asarray(fields["time"]))
    if isinstance(shared, _Memory) and isinstance(algorithm, BuiltIn):
        shared = algorithm.start(local)
    memory, algorithm = Knowledge(local, shared), current_algorithm(algorithm)
    return fields | {"arrivals": arrivals, "memory": memory, "algorithm": algorithm}
