"""What every command shares: its common flags and its output."""

import argparse
import math
import pkgutil
from pathlib import Path
from typing import Any

from jaxstruct._app import catalog, store
from jaxstruct._app.text import printable
from jaxstruct._core import checks, limits
from jaxstruct._core.batch import SCHEDULES
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.tables import LAYOUTS


def path(text: str) -> Path:
    return Path(text).expanduser()


def numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(word) for word in text.strip(" ,").split(",")]
    except ValueError:
        raise checks.InputError(f"{flag} must be like 0.2,0.4,0.8, not {text!r}") from None


def title(env: str) -> str:
    """An environment's name, without folders or bytes that are not text."""
    return printable(Path(env).name)


def add_sizes(parser: argparse.ArgumentParser, *, horizon: int, runs: int) -> None:
    add = parser.add_argument
    add("--horizon", type=float, default=horizon, help="steps per run (default %(default)s)")
    add("--runs", type=float, default=runs, help="independent runs (default %(default)s)")
    add("--seed", type=int, default=0, help="the seed of all runs (default %(default)s)")


def add_common(parser: argparse.ArgumentParser, *, horizon: int, runs: int, delta: float) -> None:
    add_sizes(parser, horizon=horizon, runs=runs)
    add = parser.add_argument
    add("--delta", type=float, default=delta, help="the risk, in (0, 1) (default %(default)s)")
    add("--radius-scale", type=float, default=1.0, help="multiplies the radii (default 1)")
    add_output(parser)


def add_output(parser: argparse.ArgumentParser, schedule: bool = True) -> None:
    add = parser.add_argument
    if schedule:
        add("--schedule", choices=SCHEDULES, default="auto", help="auto: parallel except on a CPU")
    add("--out", type=path, help="a folder for results.nc, summary.csv and the plot")
    add("--json", action="store_true", help="print one JSON object and nothing else")


def add_bounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bounds", action="store_true", help="store and plot the regret bounds that apply"
    )


def add_file_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--reward-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="of a file's rewards")
    add("--layout", type=str.upper, choices=LAYOUTS, help="of an .npz's transitions (default SAS)")


def environment(name: str, args: argparse.Namespace, horizon: int) -> MDP:
    return catalog.make_environment(
        name, horizon, reward_range=args.reward_range, layout=args.layout
    )


def check_common(args: argparse.Namespace) -> dict[str, Any]:
    """Check the common flags, and return those that determine the results."""
    args.horizon = checks.whole_number("--horizon", args.horizon, 1, limits.HORIZON)
    args.runs = checks.whole_number("--runs", args.runs, 1, limits.RUNS)
    checks.whole_number("--seed", args.seed, 0, 2**32 - 1)
    checks.DELTA.check(args.delta)
    checks.RADIUS_SCALE.check(args.radius_scale)
    names = ("horizon", "runs", "seed", "delta", "radius_scale")
    return {name: getattr(args, name) for name in names}


def figures(file: str, function: str) -> store.Figures:
    """`function` is MODULE:NAME in this package. Matplotlib is slow to import, so that waits."""
    return {file: lambda *args: pkgutil.resolve_name(f"jaxstruct._app.{function}")(*args)}


def open_folder(
    args: argparse.Namespace, study: dict[str, Any], drawn: store.Figures
) -> store.Folder | None:
    """The --out folder, if any, locked until the command ends."""
    return args.out and args.held.enter_context(store.Folder(args.out, study, drawn).locked())


def save(args: argparse.Namespace, folder: store.Folder | None, data: Any, summary: Any) -> None:
    if folder:
        folder.save(data, summary)
        announce(args, folder.figures)


def announce(args: argparse.Namespace, drawn: store.Figures) -> None:
    if args.out and not args.json:
        print(f"\nSaved {', '.join([store.DATA_FILE, store.SUMMARY_FILE, *drawn])} in {args.out}")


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
