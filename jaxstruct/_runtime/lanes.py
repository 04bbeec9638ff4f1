"""Make `jax.vmap` of a loop-heavy function use the schedule that suits the device."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstruct._core.checks import is_traced
from jaxstruct._core.schedule import in_parallel


def default_device() -> Any:
    with jax.ensure_compile_time_eval():
        return next(iter(jnp.zeros(()).devices()))


def on_accelerator() -> bool:
    return default_device().platform != "cpu"


def lanewise(function: Callable[..., Any], refusal: str) -> Callable[..., Any]:
    """Under `jax.vmap`, run lanes one after another on a CPU and together elsewhere.

    Vectorised loops make every lane wait for the slowest and turn scalar updates into scatters,
    which costs a CPU over ten times the time. On an accelerator, a single call is a vectorised
    batch of one, since scalar loops are slow there. `function` must take every traced value as
    an argument. Differentiating the result raises, as autodiff through these loops would be wrong.

    Args:
        refusal: The message of that error.
    """

    @jax.custom_batching.custom_vmap
    def one_lane(*args: Any) -> Any:
        # Without this, folding a caller's constants into the loops could change their rounding.
        args = lax.optimization_barrier(args)
        if not on_accelerator():
            return function(*args)
        batch = in_parallel(lambda _: function(*args), jnp.zeros(1))
        return jax.tree.map(lambda leaf: leaf[0], batch)

    @one_lane.def_vmap
    def many_lanes(size: int, is_batched: list[Any], *args: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(args)
        flags = jax.tree.leaves(is_batched)
        batched = [leaf for leaf, flag in zip(leaves, flags, strict=True) if flag]

        def arguments(lane: list[Any]) -> Any:
            own = iter(lane)
            pairs = zip(leaves, flags, strict=True)
            return jax.tree.unflatten(tree, [next(own) if flag else leaf for leaf, flag in pairs])

        result = lax.platform_dependent(
            cpu=lambda: lax.map(lambda lane: one_lane(*arguments(lane)), batched),
            default=lambda: in_parallel(lambda lane: function(*arguments(lane)), batched),
        )
        return result, jax.tree.map(lambda _: True, result)

    return jax.jit(not_differentiable(one_lane, refusal))


def warning_if_differentiated(value: Any, message: str) -> Any:
    """Return `value`, and give a `RuntimeWarning` when a derivative is taken through it."""
    guarded = jax.custom_jvp(lambda x: x)

    @guarded.defjvp
    def warn(primals: Any, tangents: Any) -> Any:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return primals[0], tangents[0]

    return guarded(value)


def not_differentiable(function: Callable[..., Any], refusal: str) -> Callable[..., Any]:
    guarded = jax.custom_jvp(lambda *args: function(*args))

    @guarded.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise TypeError(refusal)

    return lambda *args: guarded(*args) if is_traced(args) else function(*args)
