"""Run many independent lanes of one compiled program, in chunks, on every core."""

import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import limits, random
from jaxstruct._core.checks import InputError, within_limit
from jaxstruct._core.lanes import LANES
from jaxstruct._core.status import raise_for

_CPU_LANES = 64
_CPU_CHUNK_BYTES = 2**20
_CPU_CHUNK_SECONDS = 0.1
_ACCELERATOR_LANES = 16_384
_ACCELERATOR_CHUNK_BYTES = 2**31

Lane = Callable[[Array, Any], Any]
SCHEDULES = ("auto", "sequential", "parallel")


def runs_together(schedule: str) -> bool:
    """Whether lanes are vectorised; for "auto", unless the default device is a CPU."""
    if schedule not in SCHEDULES:
        raise InputError(f"schedule must be one of {', '.join(SCHEDULES)}, not {schedule!r}")
    if schedule != "auto":
        return schedule == "parallel"
    return default_device().platform != "cpu"


def default_device() -> Any:
    with jax.ensure_compile_time_eval():
        return next(iter(jnp.zeros(()).devices()))


@functools.cache
def seeded(run: Callable[..., Any]) -> Lane:
    """Lane i of `run(key, ...)`, on child i of the job's key. Cached, so that JAX's cache hits."""
    return jax.jit(lambda index, job: run(random.child(job[0], index), *job[1:]))


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_results(size: int) -> None:
    advice = "; use fewer runs or checkpoints, or record less"
    within_limit("the size of the results in bytes", size, limits.RESULT_BYTES, advice)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _in_turn(lane: Lane, capacity: int, shared: Any, first: Array, count: Array) -> Any:
    """The number of lanes is traced, so one compilation serves any number of runs."""

    def fill(slot: Array, results: Any) -> Any:
        return jax.tree.map(
            lambda all_, one: all_.at[slot].set(one), results, lane(first + slot, shared)
        )

    shapes = jax.eval_shape(lane, first, shared)
    blank = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), count, fill, blank)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _together(lane: Lane, capacity: int, shared: Any, first: Array, count: Array) -> Any:
    """Spare lanes of the last chunk repeat its last run."""
    slots = jnp.minimum(jnp.arange(capacity, dtype=jnp.int32), count - 1)
    return jax.vmap(lane, (0, None), axis_name=LANES)(first + slots, shared)


class Batch:
    """`lane(index, shared)` for each index below `size`. Constructing it compiles it.

    Args:
        working_bytes: About what one lane needs while it runs, to size vectorised chunks.
        together: Whether a chunk's lanes are vectorised, or run in turn.
    """

    def __init__(
        self, lane: Lane, shared: Any, size: int, working_bytes: int, together: bool
    ) -> None:
        self._shared, self._size, self._together = shared, size, together
        self._shapes = jax.make_jaxpr(lane, axis_env=[(LANES, 1)] * together, return_shape=True)(
            np.int32(0), shared
        )[1]
        result_bytes = size_in_bytes(self._shapes)
        check_results(size * result_bytes)
        if together:
            fits = _ACCELERATOR_CHUNK_BYTES // (working_bytes + result_bytes)
            chunks = -(-size // max(1, min(_ACCELERATOR_LANES, fits)))
            self._capacity = -(-size // chunks)
        else:
            self._capacity = max(1, min(_CPU_LANES, _CPU_CHUNK_BYTES // result_bytes))
        schedule = _together if together else _in_turn
        lowered = schedule.lower(lane, self._capacity, shared, np.int32(0), np.int32(1))
        self._program = lowered.compile()

    def run(self, progress: Callable[[int], object] | None = None) -> Any:
        """Return NumPy results stacked by lane; call `progress` with each chunk's size.

        A lane whose `status` is not OK raises.
        """
        results = jax.tree.map(lambda s: np.empty((self._size, *s.shape), s.dtype), self._shapes)

        def chunk(first: int, count: int) -> tuple[int, float]:
            began = time.perf_counter()
            part = self._program(self._shared, np.int32(first), np.int32(count))
            for into, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
                into[first : first + count] = np.asarray(leaf)[:count]
            return count, time.perf_counter() - began

        # XLA releases the GIL and runs calls from different threads side by side, so threads
        # reach every core with no global JAX setting.
        workers = 1 if self._together else usable_cores()
        pending: set[Future[tuple[int, float]]] = set()
        issued, timely = 0, 1
        with ThreadPoolExecutor(workers) as pool:
            while issued < self._size or pending:
                while issued < self._size and len(pending) < workers:
                    left = self._size - issued
                    # Chunks stay short for the progress bar, and shrink so that cores end together.
                    wanted = left if self._together else min(timely, -(-left // (2 * workers)))
                    count = min(wanted, self._capacity)
                    pending.add(pool.submit(chunk, issued, count))
                    issued += count
                done, pending = wait(pending, return_when=FIRST_COMPLETED)
                for future in done:
                    count, seconds = future.result()
                    timely = max(1, int(count * _CPU_CHUNK_SECONDS / seconds))
                    if progress is not None:
                        progress(count)
        raise_for(results.status)
        return results


def run_traced(lane: Lane, shared: Any, size: int) -> Any:
    """What `Batch.run` gives, staged as a `vmap`, for use under `jit`."""
    return jax.vmap(lane, (0, None), axis_name=LANES)(jnp.arange(size, dtype=jnp.int32), shared)
