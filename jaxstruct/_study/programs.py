"""Identifies a user's algorithm by the program that its runs trace to."""

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxstruct._runtime import Job, Simulator


@functools.cache
def tracer() -> str:
    """Hash JAX's version and this package's source, on which every traced program depends."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(
        b"".join([jax.__version__.encode(), *map(Path.read_bytes, sources)])
    ).hexdigest()


def program_hash(simulator: Simulator, job: Job, source: str) -> str:
    """Hash the operations and constants of a run. The `source` stands in for any host callback."""
    hashed = hashlib.sha256()
    for part in _parts(simulator.trace(job), source):
        hashed.update(part if isinstance(part, bytes) else f"{part}\0".encode())
    return hashed.hexdigest()


def _parts(value: Any, source: str) -> Iterator[str | bytes]:
    """Describe a part of a program in full. JAX's own printout leaves out the arrays."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        yield from _parts(list(getattr(value, "consts", ())), source)
        yield from _equations(jaxpr, source)
    elif isinstance(value, list | tuple):
        yield len(value).to_bytes(8)
        for item in value:
            yield from _parts(item, source)
    elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _parts(jax.random.key_data(value), source)
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        yield from (f"{array.dtype}{array.shape}", array.tobytes())
    elif isinstance(value, set | frozenset):
        yield str(sorted(map(str, value)))
    elif isinstance(value, type) or not (callable(value) or hasattr(value, "call_wrapped")):
        yield re.sub(
            r"0x[0-9a-f]+", "", repr(value)
        )  # a function, such as a derivative, never runs


def _equations(jaxpr: Any, source: str) -> Iterator[str | bytes]:
    numbers = {var: number for number, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def operands(variables: list[Any]) -> list[Any]:
        return [
            (str(x.aval), x.val if isinstance(x, core.Literal) else numbers[x]) for x in variables
        ]

    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, sorted(equation.params.items())
        settings = [setting for setting in settings if setting[0] != "name"]
        yield from _parts([name, operands(equation.invars), settings], source)
        yield source if "callback" in name else ""
        numbers |= {var: len(numbers) + i for i, var in enumerate(equation.outvars)}
    yield from _parts(operands(jaxpr.outvars), source)
