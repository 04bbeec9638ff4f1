"""Runs many lanes of one compiled program, in chunks, on every core and device.

A lane is one independent run within a batch.
"""

import functools
import os
import threading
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
from jaxstruct._core.schedule import in_parallel
from jaxstruct._runtime.lanes import default_device, on_accelerator
from jaxstruct._runtime.status import raise_for

_CPU_LANES = 64
_CPU_CHUNK_BYTES = 2**20
_CPU_CHUNK_SECONDS = 0.1
_CHECK_SECONDS = 0.5
_ACCELERATOR_LANES = 16_384
_ASSUMED_MEMORY = 2**32  # of a device that does not report its own
_MEMORY_SHARE = 0.5  # that a chunk may fill; the last chunk's results are still there

Lane = Callable[[Array, Any], Any]
SCHEDULES = ("auto", "sequential", "parallel")


def is_parallel(schedule: str) -> bool:
    """Return whether lanes are vectorised. With "auto" they are, except on a CPU."""
    if schedule not in SCHEDULES:
        raise InputError(f"schedule must be one of {', '.join(SCHEDULES)}, not {schedule!r}")
    if schedule != "auto":
        return schedule == "parallel"
    return on_accelerator()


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


def working_memory(program: Any) -> int:
    """Return the bytes that a compiled program needs on one device, beyond its arguments."""
    analysis = program.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def spans_of(runs: np.ndarray) -> list[range]:
    """Split rising numbers into ranges."""
    return [range(x[0], x[-1] + 1) for x in np.split(runs, np.flatnonzero(np.diff(runs) > 1) + 1)]


def check_results(size: int) -> None:
    advice = "; use fewer runs or checkpoints, or record less"
    within_limit("the size of the results in bytes", size, limits.RESULT_BYTES, advice)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_sequential(lane: Lane, capacity: int, shared: Any, first: Array, count: Array) -> Any:
    """Run lanes one after another. Their number is traced, so one compilation serves any number."""

    def fill(slot: Array, results: Any) -> Any:
        return jax.tree.map(
            lambda all_, one: all_.at[slot].set(one), results, lane(first + slot, shared)
        )

    shapes = jax.eval_shape(lane, first, shared)
    blank = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), count, fill, blank)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_parallel(lane: Lane, capacity: int, shared: Any, first: Array, count: Array) -> Any:
    """Run lanes under `vmap`. The spare lanes of the last chunk repeat its last run."""
    slots = jnp.minimum(jnp.arange(capacity, dtype=jnp.int32), jnp.maximum(count - 1, 0))
    return in_parallel(lambda index: lane(index, shared), first + slots)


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


def in_background(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Call a function in a thread that, unlike an executor's, nothing ever waits for."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


class Batch:
    """Compiles `work` for `size` lanes, and calls `while_compiling` on a core that is idle then."""

    def __init__(
        self, work: "Work", size: int, while_compiling: Callable[[], object] = lambda: None
    ) -> None:
        lane, self._shared, self._parallel, options = work
        self._size, self._devices = size, local_devices()
        schedule = _run_parallel if self._parallel else _run_sequential
        self._sharding: NamedSharding | None = None
        if len(self._devices) > 1:
            mesh = Mesh(np.array(self._devices), ("jaxstruct_devices",))
            schedule = _sharded(schedule, mesh)
            self._sharding = NamedSharding(mesh, PartitionSpec())
            self.on(self._shared)

        def compiled(capacity: int) -> Any:
            lowered = schedule.lower(lane, capacity, self._shared, np.int32(0), np.int32(1))
            with ThreadPoolExecutor(1) as pool:  # tracing held the GIL; compiling does not
                pool.submit(while_compiling)
                return lowered.compile(options)

        if self._parallel:
            self._capacity, self._program = self._widest_that_fits(compiled)
        else:
            result_bytes = size_in_bytes(jax.eval_shape(lane, np.int32(0), work.shared))
            self._capacity = max(1, min(_CPU_LANES, _CPU_CHUNK_BYTES // result_bytes))
            self._program = compiled(self._capacity)

    def on(self, shared: Any) -> "Batch":
        """Use other shared arguments, of the same shapes, from now on."""
        self._shared = jax.device_put(shared, self._sharding) if self._sharding else shared
        return self

    def _widest_that_fits(self, compiled: Callable[[int], Any]) -> tuple[int, Any]:
        """Compile for equal chunks, and again for narrower ones if they need too much memory."""
        memory = (self._devices[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
        each, most = -(-self._size // len(self._devices)), _ACCELERATOR_LANES
        while True:
            capacity = -(-each // -(-each // most))
            program = compiled(capacity)
            fits = int(capacity * _MEMORY_SHARE * memory / working_memory(program))
            if fits >= capacity or capacity == 1:
                return capacity, program
            most = max(1, fits)

    def _chunk(self, lanes: range) -> tuple[range, Any, float]:
        began = time.perf_counter()
        part = self._program(self._shared, np.int32(lanes.start), np.int32(len(lanes)))
        device, slot = np.divmod(np.arange(len(lanes)), -(-len(lanes) // len(self._devices)))
        part = jax.tree.map(lambda leaf: np.asarray(leaf)[device * self._capacity + slot], part)
        return lanes, part, time.perf_counter() - began

    def chunks(
        self, spans: Iterable[range], check: Callable[[], object] = lambda: None
    ) -> Iterator[tuple[range, Any]]:
        """Yield some of those lanes and their stacked NumPy results, as they finish.

        A lane whose `status` is not OK raises. So may `check`, which is called twice a second. An
        exception, such as that of Ctrl-C, does not wait for the chunks that are running.
        """
        waiting, devices = [span for span in spans if span][::-1], len(self._devices)
        # XLA releases the GIL and runs calls from different threads side by side, so threads
        # reach every core with no global JAX setting.
        workers = 1 if self._parallel else -(-usable_cores() // devices)
        pending: set[Future[tuple[range, Any, float]]] = set()
        left, chunk_size = sum(map(len, waiting)), 1
        done: set[Future[tuple[range, Any, float]]] = set()
        checked = time.monotonic()
        while waiting or pending or done:
            while waiting and len(pending) < workers:
                # Chunks stay short for the progress bar, and shrink so that cores end together.
                wanted = left if self._parallel else min(chunk_size, -(-left // (2 * workers)))
                span, count = waiting.pop(), min(max(wanted, devices), devices * self._capacity)
                pending.add(in_background(self._chunk, span[:count]))
                if count < len(span):
                    waiting.append(span[count:])
                left -= len(span[:count])
            for future in done:  # after submitting, so that no core waits for the caller
                lanes, part, seconds = future.result()
                chunk_size = max(1, int(len(lanes) * _CPU_CHUNK_SECONDS / seconds))
                raise_for(part.status)
                yield lanes, part
            done, pending = wait(pending, _CHECK_SECONDS, FIRST_COMPLETED)
            if time.monotonic() >= checked + _CHECK_SECONDS:
                check()
                checked = time.monotonic()

    def run(self, progress: Callable[[int], object] | None = None) -> Any:
        """Return all lanes' results; call `progress` with each chunk's size."""
        shapes = jax.tree.map(
            lambda chunk: jax.ShapeDtypeStruct((self._size, *chunk.shape[1:]), chunk.dtype),
            self._program.out_info,
        )
        check_results(size_in_bytes(shapes))
        results = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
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
    parallel: bool  # whether a chunk's lanes are vectorised, or run in turn
    compiler_options: dict[str, Any] | None = None

    def run(self, size: int, progress: Callable[[int], object] | None = None) -> Any:
        """Return the results as JAX arrays. Under `jit` or `vmap`, this is traced as a `vmap`."""
        if is_traced(self.shared):
            lanes = jnp.arange(size, dtype=jnp.int32)
            if self.parallel:
                return in_parallel(lambda index: self.lane(index, self.shared), lanes)
            return jax.vmap(self.lane, (0, None))(lanes, self.shared)
        return jax.device_put(Batch(self, size).run(progress))
