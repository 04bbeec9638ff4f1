"""Names the `while` loops of a program after their bodies, and counts their iterations."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import jax
from jax import lax


@contextlib.contextmanager
def named_loops(on_iteration: Callable[[str], object] | None = None) -> Iterator[None]:
    """Put each loop that is traced meanwhile in a scope `loop.NAME`."""
    while_loop = lax.while_loop

    def named(condition: Callable, body: Callable, initial: object) -> object:
        name = body.__qualname__.replace(".<locals>", "").replace("<lambda>", "lambda")

        def reporting(state: object) -> object:
            if on_iteration is not None:
                jax.debug.callback(lambda: on_iteration(name))
            return body(state)

        with jax.named_scope(f"loop.{name}"):
            return while_loop(condition, reporting, initial)

    jax.clear_caches()  # an earlier trace would be used again, without the names
    with mock.patch.object(lax, "while_loop", named):
        yield
    jax.clear_caches()


def count_iterations(call: Callable[[], object]) -> tuple[object, collections.Counter]:
    """Return the result, and the iterations of each loop. They are the same on any device."""
    iterations: collections.Counter = collections.Counter()
    with named_loops(lambda name: iterations.update([name])):
        result = jax.block_until_ready(call())
        jax.effects_barrier()
    return result, iterations
