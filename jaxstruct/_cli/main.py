"""The `jaxstruct` command."""

import argparse
import atexit
import contextlib
import gc
import os
import platform
import signal
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

import jax
import platformdirs

from jaxstruct._cli import bench, classes, compare, gradients, results, sweep
from jaxstruct._core import InputError
from jaxstruct._io.files import printable


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxstruct: {printable(message)}\n")


def run(argv: Sequence[str] | None = None) -> None:
    parser = _Parser(
        prog="jaxstruct", description="Online learning that exploits hidden equivalence structure."
    )
    parser.add_argument("--version", action="version", version=version("jaxstruct"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in (compare, sweep, results, classes, gradients, bench):
        command.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        with contextlib.ExitStack() as args.held:  # the lock on --out
            args.command(args)
    except (InputError, OSError) as error:
        parser.error(str(error))


def _keep_compiled_programs() -> None:
    """Cache compiled programs in the user's cache folder, unless JAX is told of another."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    # CPU code suits one kind of processor, and the machines of a cluster share their home folders.
    folder = platformdirs.user_cache_path("jaxstruct") / platform.node()
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main() -> None:
    # Python's own handler would wait for the compiled loop, which can run for minutes.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Tracing makes millions of objects that live on, and searching them for garbage takes seconds.
    gc.set_threshold(100_000, 50, 100)
    atexit.register(gc.freeze)
    _keep_compiled_programs()
    run()
