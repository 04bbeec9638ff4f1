"""Which device a computation runs on."""

import contextlib
import os

import jax

Placement = contextlib.AbstractContextManager[object]


def local_devices() -> list[jax.Device]:
    """Return this process's devices of the default kind, unless `jax.default_device` picks one."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def on_accelerator() -> bool:
    return local_devices()[0].platform != "cpu"


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def on_host() -> Placement:
    """Return a context that computes on the CPU, unless `JAX_PLATFORMS` rules that out."""
    with contextlib.suppress(RuntimeError):
        if on_accelerator():
            return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


def on_host_unless_chosen(*inputs: object) -> Placement:
    """As `on_host`, for narrow and sequential work, which one core does faster than a GPU.

    A user chooses a device with `jax.default_device`, by committing an input to it, or with a `jit`
    of their own.
    """
    arrays = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array)]
    is_placed = any(isinstance(x, jax.core.Tracer) or x.committed for x in arrays)
    is_chosen = is_placed or jax.default_device.value is not None
    return contextlib.nullcontext() if is_chosen else on_host()
