"""Runs many lanes of one compiled program, in chunks, on every core and device.

A lane is one independent run within a batch.
"""

import functools
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled, Wrapped

from jaxstruct._core import limits
from jaxstruct._core.checks import InputError, is_traced, within_limit
from jaxstruct._core.devices import local_devices, on_accelerator, usable_cores
from jaxstruct._core.schedule import in_parallel
from jaxstruct._runtime import tuning
from jaxstruct._runtime.status import raise_for

_CPU_LANES = 64
_CPU_CHUNK_BYTES = 2**20
_CPU_CHUNK_SECONDS = 0.1
_CHECK_SECONDS = 0.5
_ACCELERATOR_LANES = 16_384
_ASSUMED_MEMORY = 2**32  # of a device that does not report its own
_MEMORY_SHARE = 0.5  # of JAX's memory that a chunk may fill; the last one's results are still there
SCHEDULES = ("auto", "sequential", "parallel")


class Outcome(Protocol):
    """The results of a run, as a pytree."""

    @property
    def status(self) -> Array: ...


Shared = TypeVar("Shared")
Result = TypeVar("Result", bound=Outcome)
Value = TypeVar("Value")
Lane = Callable[[Array, Shared], Result]
Options = Mapping[str, str | bool | int]


def is_parallel(schedule: str) -> bool:
    """Return whether lanes are vectorised. With "auto" they are, except on a CPU."""
    if schedule not in SCHEDULES:
        raise InputError(f"schedule must be one of {', '.join(SCHEDULES)}, not {schedule!r}")
    return on_accelerator() if schedule == "auto" else schedule == "parallel"


def size_in_bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def spans_of(runs: np.ndarray) -> list[range]:
    """Split rising numbers into ranges."""
    return [range(x[0], x[-1] + 1) for x in np.split(runs, np.flatnonzero(np.diff(runs) > 1) + 1)]


def check_results(size: int) -> None:
    advice = "; use fewer runs or checkpoints, or record less"
    within_limit("the size of the results in bytes", size, limits.RESULT_BYTES, advice)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_sequential(
    lane: Lane[Shared, Result], capacity: int, shared: Shared, first: Array, count: Array
) -> Result:
    """Run lanes one after another. Their number is traced, so one compilation serves any number."""

    def fill(slot: Array, results: Result) -> Result:
        def stored(stack: Array, one: Array) -> Array:
            return lax.dynamic_update_index_in_dim(
                stack, one, slot, 0, allow_negative_indices=False
            )

        return jax.tree.map(stored, results, lane(first + slot, shared))

    shapes = jax.eval_shape(lane, first, shared)
    blank = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), count, fill, blank)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_parallel(
    lane: Lane[Shared, Result], capacity: int, shared: Shared, first: Array, count: Array
) -> Result:
    """Run lanes under `vmap`. The spare lanes of the last chunk repeat its last run."""
    slots = jnp.minimum(jnp.arange(capacity, dtype=jnp.int32), jnp.maximum(count - 1, 0))
    return in_parallel(lambda index: lane(index, shared), first + slots)


@functools.cache
def _sharded(schedule: Wrapped, mesh: Mesh) -> Wrapped:
    """Give each device an equal share of a chunk, in order. The devices never communicate."""

    def everywhere(
        lane: Lane[Shared, Result], capacity: int, shared: Shared, first: Array, count: Array
    ) -> Result:
        def own_share(shared: Shared, first: Array, count: Array) -> Result:
            share = -(-count // mesh.size)
            before = share * lax.axis_index(mesh.axis_names)
            own = jnp.clip(count - before, 0, share)
            return schedule(lane, capacity, shared, first + jnp.minimum(before, count - 1), own)

        whole, split = PartitionSpec(), PartitionSpec(*mesh.axis_names)
        each = jax.shard_map(own_share, mesh=mesh, in_specs=whole, out_specs=split, check_vma=False)
        return each(shared, first, count)

    return jax.jit(everywhere, static_argnums=(0, 1))


def in_background(function: Callable[..., Value], *arguments: object) -> Future[Value]:
    """Call a function in a thread that, unlike an executor's, nothing ever waits for."""
    future: Future[Value] = Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


# What trials found, by program and horizon: the width of a chunk, and whether it is one graph.
_TUNED: dict[Hashable, tuple[int, bool]] = {}
_TRIALS = threading.Lock()  # programs may be compiled side by side, but are timed alone


class Batch(Generic[Shared, Result]):
    """Compiles `work` for `size` lanes, and calls `while_compiling` on a core that is idle then."""

    def __init__(
        self,
        work: "Work[Shared, Result]",
        size: int,
        while_compiling: Callable[[], object] = lambda: None,
    ) -> None:
        self._work, self._size, self._while_compiling = work, size, while_compiling
        self._devices = local_devices()
        self._schedule: Wrapped = _run_parallel if work.parallel else _run_sequential
        self._sharding: NamedSharding | None = None
        if len(self._devices) > 1:
            mesh = Mesh(np.array(self._devices), ("jaxstruct_devices",))
            self._schedule = _sharded(self._schedule, mesh)
            self._sharding = NamedSharding(mesh, PartitionSpec())
        self.on(work.shared)
        if work.parallel:
            self._fit_to_device()
        else:
            result_bytes = size_in_bytes(jax.eval_shape(work.lane, np.int32(0), work.shared))
            self._capacity = max(1, min(_CPU_LANES, _CPU_CHUNK_BYTES // result_bytes))
            self._program = self._compiled(self._capacity)

    def on(self, shared: Shared) -> "Batch[Shared, Result]":
        """Use other shared arguments, of the same shapes, from now on."""
        self._shared = jax.device_put(shared, self._sharding) if self._sharding else shared
        return self

    def _traced(self, capacity: int) -> jax.stages.Traced:
        return self._schedule.trace(
            self._work.lane, capacity, self._shared, np.int32(0), np.int32(1)
        )

    def _compiled(self, capacity: int, options: Options | None = None) -> Compiled:
        lowered = self._traced(capacity).lower()
        with ThreadPoolExecutor(1) as pool:  # tracing held the GIL; compiling does not
            pool.submit(self._while_compiling)
            return lowered.compile(dict(options or self._work.compiler_options or {}) or None)

    def _fit_to_device(self) -> None:
        """Choose a parallel chunk's width by its memory, and on an accelerator by trials too."""
        work, began = self._work, time.perf_counter()
        memory = (self._devices[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
        lanes = -(-self._size // len(self._devices))
        widest = tuning.equal_chunks(lanes, _ACCELERATOR_LANES)
        largest = -(-tuning.largest_array(self._traced(widest).jaxpr.jaxpr) // widest)
        self._capacity, self._program = tuning.widest_that_fits(
            self._compiled, lanes, _ACCELERATOR_LANES, largest, int(_MEMORY_SHARE * memory)
        )
        if not (on_accelerator() and work.horizons) or work.compiler_options is not None:
            return
        horizon = min(int(np.max(times)) for times in work.horizons)
        name = work.lane, self._program.in_tree, str(self._program.in_avals), lanes, horizon
        if name not in _TUNED:
            compile_seconds = time.perf_counter() - began
            with _TRIALS:
                _TUNED[name] = self._tried(lanes, horizon, compile_seconds)
        self._capacity, is_graph = _TUNED[name]
        self._program = self._compiled(self._capacity, tuning.GRAPH_OPTIONS if is_graph else None)

    def _tried(self, lanes: int, horizon: int, compile_seconds: float) -> tuple[int, bool]:
        """Run short horizons. Return the width of a chunk, and whether to run it as one graph."""
        trial, seconds = tuning.foreseen(self._trials(self._program, self._capacity), horizon)
        batch_seconds = seconds * lanes / self._capacity
        if (width := tuning.timely_width(lanes, self._capacity, seconds)) < self._capacity:
            trial = tuning.foreseen(self._trials(self._compiled(width), width), horizon)[0]
        if not tuning.repays_compiling(batch_seconds, compile_seconds):
            return width, False
        try:
            graph = self._compiled(width, tuning.GRAPH_OPTIONS)
            return width, tuning.is_better(self._trials(graph, width), trial)
        except jax.errors.JaxRuntimeError:  # not every accelerator and driver has such graphs
            return width, False

    def _trials(self, program: Compiled, width: int) -> Callable[[int], tuning.Trial]:
        """Return a function that runs the first chunk to a short horizon."""
        work, count = self._work, np.int32(min(self._size, width * len(self._devices)))

        def trial(horizon: int) -> tuning.Trial:
            def shortened(leaf: Array) -> Array | np.ndarray:
                is_time = any(leaf is times for times in work.horizons)
                return np.minimum(np.asarray(leaf), np.int32(horizon)) if is_time else leaf

            shared = jax.device_put(jax.tree.map(shortened, work.shared), self._sharding)
            began = time.perf_counter()
            results = jax.block_until_ready(program(shared, np.int32(0), count))
            return tuning.Trial(horizon, results, time.perf_counter() - began)

        return trial

    def _chunk(self, lanes: range) -> tuple[range, Result, float]:
        began = time.perf_counter()
        part = self._program(self._shared, np.int32(lanes.start), np.int32(len(lanes)))
        device, slot = np.divmod(np.arange(len(lanes)), -(-len(lanes) // len(self._devices)))
        part = jax.tree.map(lambda leaf: np.asarray(leaf)[device * self._capacity + slot], part)
        return lanes, part, time.perf_counter() - began

    def chunks(
        self, spans: Iterable[range], check: Callable[[], object] = lambda: None
    ) -> Iterator[tuple[range, Result]]:
        """Yield some of those lanes and their stacked NumPy results, as they finish.

        A lane whose `status` is not OK raises. So may `check`, which is called twice a second. An
        exception, such as that of Ctrl-C, does not wait for the chunks that are running.
        """
        waiting, devices = [span for span in spans if span][::-1], len(self._devices)
        # XLA releases the GIL and runs calls from different threads side by side, so threads
        # reach every core with no global JAX setting.
        workers = 1 if self._work.parallel else -(-usable_cores() // devices)
        pending: set[Future[tuple[range, Result, float]]] = set()
        left, chunk_size = sum(map(len, waiting)), 1
        done: set[Future[tuple[range, Result, float]]] = set()
        checked = time.monotonic()
        while waiting or pending or done:
            while waiting and len(pending) < workers:
                # Chunks stay short for the progress bar, and shrink so that cores end together.
                wanted = left if self._work.parallel else min(chunk_size, -(-left // (2 * workers)))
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

    def run(self, progress: Callable[[int], object] | None = None) -> Result:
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


class Work(NamedTuple, Generic[Shared, Result]):
    """The independent lanes `lane(index, shared)`, before they are compiled."""

    lane: Lane[Shared, Result]
    shared: Shared
    parallel: bool  # whether a chunk's lanes are vectorised, or run one after another
    horizons: tuple[Array, ...] = ()  # the leaves of `shared` to lower for a shorter run
    compiler_options: Options | None = None  # if there are any, no others are tried

    def run(self, size: int, progress: Callable[[int], object] | None = None) -> Result:
        """Return the results as JAX arrays. Under `jit` or `vmap`, this is traced as a `vmap`."""
        if is_traced(self.shared):
            lanes = jnp.arange(size, dtype=jnp.int32)
            if self.parallel:
                return in_parallel(lambda index: self.lane(index, self.shared), lanes)
            return jax.vmap(self.lane, (0, None))(lanes, self.shared)
        return jax.device_put(Batch(self, size).run(progress))
