"""Make `jax.vmap` of a loop-heavy function use the schedule that suits the device."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from jaxstruct._core import devices
from jaxstruct._core.checks import is_traced
from jaxstruct._core.schedule import as_batch_of_one, in_parallel, is_parallel

Result = TypeVar("Result")


def lanewise(function: Callable[..., Result], refusal: str) -> Callable[..., Result]:
    """Compile a function `on_own_schedule`, and refuse derivatives, which would be wrong.

    Args:
        refusal: The message of that error.
    """
    return jax.jit(not_differentiable(on_own_schedule(function), refusal))


def on_own_schedule(function: Callable[..., Result]) -> Callable[..., Result]:
    """Under `jax.vmap`, run lanes one after another on a CPU and together elsewhere.

    Vectorised loops make every lane wait for the slowest and turn scalar updates into scatters,
    which costs a CPU over ten times the time. On an accelerator, a single call is a vectorised
    batch of one, since scalar loops are slow there. `function` must take every traced value as
    an argument.
    """

    @jax.custom_batching.custom_vmap
    def one_lane(*args: object) -> Result:
        # Without this, folding a caller's constants into the loops could change their rounding.
        args = lax.optimization_barrier(args)
        if not devices.on_accelerator():
            return function(*args)
        return as_batch_of_one(lambda: function(*args))

    @one_lane.def_vmap
    def many_lanes(size: int, is_batched: list[object], *args: object) -> tuple[Result, object]:
        leaves, tree = jax.tree.flatten(args)
        flags = jax.tree.leaves(is_batched)
        batched = [leaf for leaf, flag in zip(leaves, flags, strict=True) if flag]

        def arguments(lane: list[Array]) -> tuple[object, ...]:
            own = iter(lane)
            pairs = zip(leaves, flags, strict=True)
            return jax.tree.unflatten(tree, [next(own) if flag else leaf for leaf, flag in pairs])

        result = lax.platform_dependent(
            cpu=lambda: lax.map(lambda lane: one_lane(*arguments(lane)), batched),
            default=lambda: in_parallel(lambda lane: function(*arguments(lane)), batched),
        )
        return result, jax.tree.map(lambda _: True, result)

    return lambda *args: function(*args) if is_parallel() else one_lane(*args)


def warning_if_differentiated(value: Result, message: str) -> Result:
    """Return `value`, and give a `RuntimeWarning` when a derivative is taken through it."""
    guarded = jax.custom_jvp(lambda x: x)

    @guarded.defjvp
    def warn(primals: tuple[Result], tangents: tuple[Result]) -> tuple[Result, Result]:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return primals[0], tangents[0]

    return guarded(value)


def not_differentiable(function: Callable[..., Result], refusal: str) -> Callable[..., Result]:
    guarded = jax.custom_jvp(lambda *args: function(*args))

    @guarded.defjvp
    def refuse(primals: object, tangents: object) -> tuple[Result, Result]:
        raise TypeError(refusal)

    return lambda *args: guarded(*args) if is_traced(args) else function(*args)
