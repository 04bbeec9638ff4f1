"""Pinning, timing and the C yardsticks. The benchmarks need Linux."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import jax
from tabulate import tabulate

CORES = sorted(os.sched_getaffinity(0))
_SCRATCH = tempfile.TemporaryDirectory()


def start(description: str | None, cases: Collection[str] = ()) -> argparse.Namespace:
    """Read the flags and pin this process to one core. Call it before JAX computes anything."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--yardstick", type=Path, help="a folder with the independent C programs")
    parser.add_argument("--repeats", type=int, default=5)
    if cases:
        parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    args = parser.parse_args()
    os.sched_setaffinity(0, CORES[:1])
    print(f"jax {jax.__version__}, Python {platform.python_version()}, {platform.machine()}\n")
    return args


def compile_c(source: Path, *flags: str) -> Path:
    program = Path(_SCRATCH.name, source.stem)
    subprocess.run(["cc", "-O3", "-march=native", *flags, source, "-lm", "-o", program], check=True)
    return program


def output_of(*command: object, cores: int = 1) -> dict:
    """Run a program on that many cores, and read the JSON that it prints."""
    pinned = ["taskset", "-c", ",".join(map(str, CORES[:cores])), *map(str, command)]
    return json.loads(subprocess.run(pinned, check=True, stdout=subprocess.PIPE).stdout)


def command_line(*words: object, cores: int) -> dict:
    return output_of(sys.executable, "-m", "jaxstruct", *words, "--json", cores=cores)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - began


def side_by_side(clocks: Sequence[Callable[[], float]], repeats: int) -> list[float]:
    """Each clock's median, taken in turns so that a noisy machine slows all alike."""
    rounds = [[clock() for clock in clocks] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def show(rows: list[list[str]], headers: list[str]) -> None:
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True), "\n", flush=True)
