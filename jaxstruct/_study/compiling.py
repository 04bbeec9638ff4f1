"""Compiles the programs of a study on all cores at once."""

import contextlib
import threading
import time
from collections.abc import Sequence

import jax

from jaxstruct._core.devices import usable_cores
from jaxstruct._runtime.batch import Batch, Work, in_background


def compile_side_by_side(batches: Sequence[tuple[Work, int]]) -> list[float]:
    """Fill JAX's cache with the program of each work and size. Return the seconds that each took.

    Tracing holds the GIL, but compiling does not, so two programs for each core keep all of them
    busy. An error is left for the batch itself to raise.
    """
    turns = threading.Semaphore(2 * usable_cores())
    x64, device = jax.enable_x64.value, jax.default_device.value  # these are a thread's own

    def compiled(work: Work, size: int) -> float:
        with turns, jax.enable_x64(x64), jax.default_device(device):
            began = time.perf_counter()
            with contextlib.suppress(Exception):
                Batch(work, size)
            return time.perf_counter() - began

    return [future.result() for future in [in_background(compiled, *x) for x in batches]]
