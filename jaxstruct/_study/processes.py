"""Keeps in step the processes that share a study through `jax.distributed`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxstruct._core import checks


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


class Processes:
    """All the processes, if they share a `folder`, or else this process alone."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.rank: int = jax.process_index() if folder else 0
        self.count: int = jax.process_count() if folder else 1
        self.leads = self.rank == 0

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wait at the end of the block for all processes. If it fails in one, it fails in all."""
        try:
            yield
        except Exception as error:
            self._exchange(str(error) or type(error).__name__)
            raise
        for rank, failure in enumerate(self._exchange("")):
            if failure:
                raise checks.InputError(f"process {rank}: {failure}")

    def _exchange(self, message: str) -> list[str]:
        """Return every process's message. They pass through files in the shared folder."""
        if self._folder is None or self.count == 1:
            return [message]
        files = [self._folder / f".process-{rank}" for rank in range(self.count)]
        messages = [f"{self._folder} must be one folder that all processes can write to"] * len(
            files
        )
        _barrier()
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            files[self.rank].write_text(message, "utf-8", errors="replace")
        _barrier()
        for rank, file in enumerate(files):
            with contextlib.suppress(OSError):
                messages[rank] = file.read_text("utf-8")
        _barrier()
        with contextlib.suppress(OSError):
            files[self.rank].unlink()
        return messages


def _barrier() -> None:
    # Unlike `sync_global_devices`, this has no time limit and opens no socket for collectives.
    from jax.experimental.multihost_utils import live_devices

    with live_devices(jax.devices()):
        pass
