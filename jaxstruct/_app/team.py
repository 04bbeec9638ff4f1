"""The processes that share a study through `jax.distributed`. Alone, a process is a team of one."""

import contextlib
import itertools
from collections.abc import Iterator

import jax

from jaxstruct._core import checks

_WAIT_MS = 30 * 24 * 3600 * 1000  # a process that dies is noticed by its heartbeat, much sooner
_meetings = itertools.count()


def join(coordinator: str, processes: int, process_id: int) -> None:
    """Connect to the other processes. Nothing is probed, and only the given address is bound."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise checks.InputError(f"--coordinator must be like node01:7777, not {coordinator!r}")
    checks.whole_number("--processes", processes, 1, 2**20)
    checks.whole_number("--process-id", process_id, 0, processes - 1)
    # Runs are independent, so the sockets for collectives would be opened for nothing.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


class Team:
    def __init__(self, shared: bool) -> None:
        self.rank: int = jax.process_index() if shared else 0
        self.size: int = jax.process_count() if shared else 1
        self.leads = self.rank == 0

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wait at the end until all have got there. If it fails in one, it fails in all."""
        try:
            yield
        except Exception as error:
            self._exchange(str(error) or type(error).__name__)
            raise
        for rank, failure in enumerate(self._exchange("")):
            if failure:
                raise checks.InputError(f"process {rank}: {failure}")

    def _exchange(self, message: str) -> list[str]:
        if self.size == 1:
            return [message]
        # JAX's public barrier is a collective, which times out if one process is far ahead.
        from jax._src.distributed import global_state

        client, name = global_state.client, f"jaxstruct/{next(_meetings)}"
        assert client is not None
        client.key_value_set(f"{name}/{self.rank}", message)
        return [client.blocking_key_value_get(f"{name}/{i}", _WAIT_MS) for i in range(self.size)]
