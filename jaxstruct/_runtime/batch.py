"""Runs many lanes of one compiled program, in chunks, on every core and device.

A lane is one independent run within a batch.
"""

import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxstruct._core import limits
from jaxstruct._core.checks import InputError, is_traced, within_limit
from jaxstruct._runtime.lanes import LANES
from jaxstruct._runtime.status import raise_for

_CPU_LANES = 64
_CPU_CHUNK_BYTES = 2**20
_CPU_CHUNK_SECONDS = 0.1
_ACCELERATOR_LANES = 16_384
_ASSUMED_MEMORY = 2**34  # of a device that does not report its own
_MEMORY_SHARE = 8  # a chunk may fill an eighth of the memory, as its size is only estimated

Lane = Callable[[Array, Any], Any]
SCHEDULES = ("auto", "sequential", "parallel")


def is_parallel(schedule: str) -> bool:
    """Return whether lanes are vectorised. With "auto" they are, except on a CPU."""
    if schedule not in SCHEDULES:
        raise InputError(f"schedule must be one of {', '.join(SCHEDULES)}, not {schedule!r}")
    if schedule != "auto":
        return schedule == "parallel"
    return default_device().platform != "cpu"


def default_device() -> Any:
    with jax.ensure_compile_time_eval():
        return next(iter(jnp.zeros(()).devices()))


def local_devices() -> list[Any]:
    """This process's devices of the default kind, unless `jax.default_device` picks one."""
    if isinstance(jax.default_device.value, jax.Device):
        return [jax.default_device.value]
    return jax.local_devices(backend=default_device().client)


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
def _run_in_turn(lane: Lane, capacity: int, shared: Any, first: Array, count: Array) -> Any:
    """Run lanes one after another. Their number is traced, so one compilation serves any number."""

    def fill(slot: Array, results: Any) -> Any:
        return jax.tree.map(
            lambda all_, one: all_.at[slot].set(one), results, lane(first + slot, shared)
        )

    shapes = jax.eval_shape(lane, first, shared)
    blank = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), count, fill, blank)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_vectorised(lane: Lane, capacity: int, shared: Any, first: Array, count: Array) -> Any:
    """Run lanes under `vmap`. The spare lanes of the last chunk repeat its last run."""
    slots = jnp.minimum(jnp.arange(capacity, dtype=jnp.int32), jnp.maximum(count - 1, 0))
    return jax.vmap(lane, (0, None), axis_name=LANES)(first + slots, shared)


@functools.cache
def _sharded(schedule: Callable[..., Any], mesh: Mesh) -> Any:
    """Give each device an equal share of a chunk, in order. The devices never communicate."""

    def everywhere(lane: Lane, capacity: int, *arguments: Any) -> Any:
        def own_share(shared: Any, first: Array, count: Array) -> Any:
            share = -(-count // mesh.size)
            before = share * lax.axis_index(mesh.axis_names)
            own = jnp.clip(count - before, 0, share)
            return schedule(lane, capacity, shared, first + jnp.minimum(before, count - 1), own)

        specs: dict = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(*mesh.axis_names)}
        return jax.shard_map(own_share, mesh=mesh, check_vma=False, **specs)(*arguments)

    return jax.jit(everywhere, static_argnums=(0, 1))


class Batch:
    """Compiles `work` for `size` lanes, and calls `while_compiling` on a core that is idle then."""

    def __init__(
        self, work: "Work", size: int, while_compiling: Callable[[], object] = lambda: None
    ) -> None:
        lane, shared, working_bytes, parallel = work
        self._size, self._parallel, self._devices = size, parallel, local_devices()
        trace = jax.make_jaxpr(lane, axis_env=[(LANES, 1)] if parallel else [], return_shape=True)
        _, self._shapes = trace(np.int32(0), shared)
        result_bytes = size_in_bytes(self._shapes)
        if parallel:
            memory = (self._devices[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
            fits = memory // _MEMORY_SHARE // (working_bytes + result_bytes)
            each = -(-size // len(self._devices))
            chunks = -(-each // max(1, min(_ACCELERATOR_LANES, fits)))
            self._capacity = -(-each // chunks)
        else:
            self._capacity = max(1, min(_CPU_LANES, _CPU_CHUNK_BYTES // result_bytes))
        schedule = _run_vectorised if parallel else _run_in_turn
        if len(self._devices) > 1:
            mesh = Mesh(np.array(self._devices), ("jaxstruct_devices",))
            schedule = _sharded(schedule, mesh)
            shared = jax.device_put(shared, NamedSharding(mesh, PartitionSpec()))
        lowered = schedule.lower(lane, self._capacity, shared, np.int32(0), np.int32(1))
        with ThreadPoolExecutor(1) as pool:  # tracing held the GIL; compiling does not
            pool.submit(while_compiling)
            self._shared, self._program = shared, lowered.compile()

    def _chunk(self, lanes: range) -> tuple[range, Any, float]:
        began = time.perf_counter()
        part = self._program(self._shared, np.int32(lanes.start), np.int32(len(lanes)))
        device, slot = np.divmod(np.arange(len(lanes)), -(-len(lanes) // len(self._devices)))
        part = jax.tree.map(lambda leaf: np.asarray(leaf)[device * self._capacity + slot], part)
        return lanes, part, time.perf_counter() - began

    def chunks(self, spans: Iterable[range]) -> Iterator[tuple[range, Any]]:
        """Yield some of those lanes and their stacked NumPy results, as they finish.

        A lane whose `status` is not OK raises.
        """
        waiting, devices = [span for span in spans if span][::-1], len(self._devices)
        # XLA releases the GIL and runs calls from different threads side by side, so threads
        # reach every core with no global JAX setting.
        workers = 1 if self._parallel else -(-usable_cores() // devices)
        pending: set[Future[tuple[range, Any, float]]] = set()
        left, chunk_size = sum(map(len, waiting)), 1
        with ThreadPoolExecutor(workers) as pool:
            done: set[Future[tuple[range, Any, float]]] = set()
            while waiting or pending or done:
                while waiting and len(pending) < workers:
                    # Chunks stay short for the progress bar, and shrink so that cores end together.
                    wanted = left if self._parallel else min(chunk_size, -(-left // (2 * workers)))
                    span, count = waiting.pop(), min(max(wanted, devices), devices * self._capacity)
                    pending.add(pool.submit(self._chunk, span[:count]))
                    if count < len(span):
                        waiting.append(span[count:])
                    left -= len(span[:count])
                for future in done:  # after submitting, so that no core waits for the caller
                    lanes, part, seconds = future.result()
                    chunk_size = max(1, int(len(lanes) * _CPU_CHUNK_SECONDS / seconds))
                    raise_for(part.status)
                    yield lanes, part
                done, pending = wait(pending, return_when=FIRST_COMPLETED)

    def run(self, progress: Callable[[int], object] | None = None) -> Any:
        """Return all lanes' results; call `progress` with each chunk's size."""
        check_results(self._size * size_in_bytes(self._shapes))
        results = jax.tree.map(lambda s: np.empty((self._size, *s.shape), s.dtype), self._shapes)
        for lanes, part in self.chunks([range(self._size)]):
            for into, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
                into[lanes.start : lanes.stop] = leaf
            if progress is not None:
                progress(len(lanes))
        return results


class Work(NamedTuple):
    """The independent lanes `lane(index, shared)`, before they are compiled."""

    lane: Lane
    shared: Any
    working_bytes: int  # about what one lane needs while it runs, to size vectorised chunks
    parallel: bool  # whether a chunk's lanes are vectorised, or run in turn

    def run(self, size: int, progress: Callable[[int], object] | None = None) -> Any:
        """Return the results as JAX arrays. Under `jit` or `vmap`, this is traced as a `vmap`."""
        if is_traced(self.shared):
            lanes = jnp.arange(size, dtype=jnp.int32)
            return jax.vmap(self.lane, (0, None), axis_name=LANES)(lanes, self.shared)
        return jax.device_put(Batch(self, size).run(progress))
