"""What every command shares: its common flags, the timing of its batches, and its output."""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from jaxstruct._app import store
from jaxstruct._core import checks, limits
from jaxstruct._core.batch import SCHEDULES, Batch


def path(text: str) -> Path:
    return Path(text).expanduser()


def numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(word) for word in text.strip(" ,").split(",")]
    except ValueError:
        raise checks.InputError(f"{flag} must be like 0.2,0.4,0.8, not {text!r}") from None


def title(env: str) -> str:
    """An environment's name, without folders or bytes that are not text."""
    return Path(env).name.encode(errors="replace").decode()


def add_common(parser: argparse.ArgumentParser, *, horizon: int, runs: int, delta: float) -> None:
    add = parser.add_argument
    add("--horizon", type=float, default=horizon, help="steps per run (default %(default)s)")
    add("--runs", type=float, default=runs, help="independent runs (default %(default)s)")
    add("--seed", type=int, default=0, help="the seed of all runs (default %(default)s)")
    add("--delta", type=float, default=delta, help="the risk, in (0, 1) (default %(default)s)")
    add("--radius-scale", type=float, default=1.0, help="multiplies the radii (default 1)")
    add_output(parser)


def add_output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--schedule", choices=SCHEDULES, default="auto", help="auto: parallel except on a CPU")
    add("--out", type=path, help="a folder for results.nc, summary.csv and the plot")
    add("--json", action="store_true", help="print one JSON object and nothing else")


def check_common(args: argparse.Namespace) -> dict[str, Any]:
    """Check the common flags, and return those that determine the results."""
    args.horizon = checks.whole_number("--horizon", args.horizon, 1, limits.HORIZON)
    args.runs = checks.whole_number("--runs", args.runs, 1, limits.RUNS)
    checks.whole_number("--seed", args.seed, 0, 2**32 - 1)
    checks.DELTA.check(args.delta)
    checks.RADIUS_SCALE.check(args.radius_scale)
    names = ("horizon", "runs", "seed", "delta", "radius_scale")
    return {name: getattr(args, name) for name in names}


class Timed(NamedTuple):
    result: Any
    seconds: float
    compile_seconds: float


def run_timed(name: str, compile_batch: Callable[[], Batch], runs: int, quiet: bool) -> Timed:
    with tqdm(total=runs, desc=name, unit="run", postfix="compiling", disable=quiet) as bar:
        began = time.perf_counter()
        batch = compile_batch()
        bar.set_postfix_str("", refresh=False)
        bar.reset()
        compiled = time.perf_counter()
        result = batch.run(bar.update)
        return Timed(result, time.perf_counter() - compiled, compiled - began)


def timings(timed: dict[str, Timed], axis: str) -> dict:
    """The two times of each batch, as variables of a dataset."""
    names = ("seconds", "compile_seconds")
    return {name: (axis, [getattr(entry, name) for entry in timed.values()]) for name in names}


def save(args: argparse.Namespace, data: Any, summary: Any, figures: dict) -> None:
    store.save(args.out, data, summary, figures)
    if not args.json:
        files = ", ".join([store.DATA_FILE, store.SUMMARY_FILE, *figures])
        print(f"\nSaved {files} in {args.out}")


def with_error(value: float, error: float) -> str:
    """Both, to the error's second significant digit, or to whole numbers."""
    if not 0 < error < math.inf:
        return f"{value:,.6g} ± {error:g}"
    decimals = max(0, 1 - math.floor(math.log10(error)))
    return f"{value:,.{decimals}f} ± {error:,.{decimals}f}"


def json_rows(summary: Any, fields: list[str]) -> dict:
    return {
        name: {field: json_number(row[field]) for field in fields}
        for name, row in summary.iterrows()
    }


def json_number(value: Any) -> float | None:
    """JSON has no NaN."""
    return None if value != value else float(value)
