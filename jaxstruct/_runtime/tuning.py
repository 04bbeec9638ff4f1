"""Chooses the width of a parallel batch, and whether a GPU runs it as one CUDA graph."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax.extend import core

# With loops in XLA's command buffers, the host no longer tests each loop's condition.
GRAPH_OPTIONS: dict[str, str | bool] = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION"
    )
}
_LIVE_ARRAYS = 32  # a program is taken to need at most so many times its largest array
_TRIAL_SECONDS = 0.5
_COMPILE_SECONDS = 5.0  # at least; a first compilation that was quicker came from a cache
_CHUNK_SECONDS = 60.0  # after which a chunk should end, so that it can be saved and shown
_FILLING_LANES = 1024  # a narrower chunk would leave a large GPU idle, and be hardly shorter


class _Analysed(Protocol):
    def memory_analysis(self) -> object: ...


Program = TypeVar("Program", bound=_Analysed)


def working_memory(program: _Analysed) -> int | None:
    """Return the bytes that a program needs on one device beyond its arguments, if XLA knows."""
    analysis = program.memory_analysis()
    sizes = [getattr(analysis, f"{part}_size_in_bytes", None) for part in ("temp", "output")]
    return None if None in sizes else sum(filter(None, sizes))


def largest_array(jaxpr: core.Jaxpr) -> int:
    """Return the size in bytes of the largest array that a traced program makes."""

    def sizes(jaxpr: core.Jaxpr) -> Iterator[int]:
        for equation in jaxpr.eqns:
            for made in (x.aval for x in equation.outvars):
                if isinstance(made, jax.core.ShapedArray):
                    yield made.size * made.dtype.itemsize
            for inner in core.jaxprs_in_params(equation.params):
                yield from sizes(inner)

    return max(sizes(jaxpr), default=1)


def equal_chunks(lanes: int, most: int) -> int:
    """Return the width that covers `lanes` in the fewest equal chunks of at most `most`."""
    return math.ceil(lanes / math.ceil(lanes / max(most, 1)))


def widest_that_fits(
    compiled: Callable[[int], Program], lanes: int, most: int, largest: int, memory: int
) -> tuple[int, Program]:
    """Return the width of a chunk, and its program.

    Compiling allocates a program's buffers in order to tune it. So the first program is narrow
    enough to fit for certain, and tells what a lane really needs.

    Args:
        largest: The bytes of the largest array that one lane makes.
    """
    width = equal_chunks(lanes, min(most, memory // (_LIVE_ARRAYS * largest)))
    program, may_widen = compiled(width), True
    while (needed := working_memory(program)) is not None:
        fitting = equal_chunks(lanes, min(most, width * memory // max(needed, 1)))
        if not (fitting < width or (may_widen and fitting >= 2 * width)):
            break
        width, program, may_widen = fitting, compiled(fitting), False
    return width, program


class Trial(NamedTuple):
    """A chunk that was run to a short horizon."""

    horizon: int
    results: object
    seconds: float


def foreseen(run: Callable[[int], Trial], horizon: int) -> tuple[Trial, float]:
    """Run ever longer trials, until one takes a while. Return it, and a whole chunk's seconds.

    Learners that plan do so ever more rarely, so the time is extended by a power law.
    """
    run(1)  # the first call loads the program
    before = last = run(1)
    while last.seconds < _TRIAL_SECONDS and 16 * last.horizon <= horizon:
        before, last = last, run(4 * last.horizon)
    power = np.clip(math.log(last.seconds / before.seconds, 4), 0, 1) if last is not before else 1
    return last, last.seconds * (horizon / last.horizon) ** float(power)


def timely_width(lanes: int, width: int, seconds: float) -> int:
    """Narrow a chunk that would take too long, as far as that makes it shorter."""
    most = max(_FILLING_LANES, int(width * _CHUNK_SECONDS / seconds))
    return equal_chunks(lanes, most) if 2 * most <= width else width


def repays_compiling(batch_seconds: float, compile_seconds: float) -> bool:
    return batch_seconds > 2 * max(compile_seconds, _COMPILE_SECONDS)


def is_better(run: Callable[[int], Trial], plain: Trial) -> bool:
    """Return whether another program gives exactly the results of a trial, and sooner."""
    run(1)
    other = run(plain.horizon)
    pairs = zip(jax.tree.leaves(plain.results), jax.tree.leaves(other.results), strict=True)
    return other.seconds < plain.seconds and all(np.array_equal(*x, equal_nan=True) for x in pairs)
