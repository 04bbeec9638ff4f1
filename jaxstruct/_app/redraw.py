"""The `plot` and `report` commands, which work from stored results alone."""

import argparse
from typing import Any

from jaxstruct._app import (
    bench,
    catalog,
    classes,
    colme,
    options,
    regret,
    samples,
    sensitivity,
    store,
    summaries,
    sweep,
    tables,
    tune,
)
from jaxstruct._core.checks import InputError

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (sweep, regret, colme, samples, classes, sensitivity, tune, bench)
}
_TABLES = {".md": "markdown", ".tex": "latex", ".txt": "text", ".csv": "csv"}
_IMAGES = ("png", "pdf", "svg")


def add_parser(commands: Any) -> None:
    plot = commands.add_parser("plot", help="redraw the figure of stored results")
    report = commands.add_parser("report", help="print a table of stored results")
    for parser in (plot, report):
        add = parser.add_argument
        add(
            "results",
            metavar="RESULTS",
            type=options.path,
            help="an --out folder, or its results.nc",
        )
        add("--measure", help="such as pseudo_regret (default regret, or for ColME error)")
        add(
            "--select",
            action="append",
            default=[],
            metavar="AXIS=VALUE",
            help="keep only these; repeatable",
        )
    add = plot.add_argument
    add(
        "--format",
        choices=_IMAGES,
        default="png",
        help="of the figure beside the results (default png)",
    )
    add("--out", type=options.path, metavar="FILE", help="write this .png, .pdf or .svg instead")
    add("--against", metavar="AXIS", help="draw the final value against this setting, not time")
    add("--log", action="store_true", help="a logarithmic vertical axis")
    add("--no-bounds", action="store_true", help="leave out any stored regret bounds")
    plot.set_defaults(command=run_plot)
    add = report.add_argument
    add("--format", choices=_TABLES.values(), help="default markdown, or that of --out")
    add("--out", type=options.path, metavar="FILE", help="write this .md, .tex, .txt or .csv file")
    add("--baseline", metavar="LABEL", help="the algorithm to compare with (default the first)")
    add("--columns", metavar="AXIS", help="give each value of this axis a column")
    report.set_defaults(command=run_report)


def _read(args: argparse.Namespace, for_runs: tuple[str, ...]) -> tuple[Any, Any, bool]:
    """The chosen data, the module that stored them, and whether any flag in `for_runs` is set."""
    data = store.load_results(args.results)
    command = store.study_of(data).get("command")
    if command not in _COMMANDS:
        raise InputError(f"{args.results} is from the command {command!r}; upgrade jaxstruct")
    given = [flag for flag in ("measure", "select", *for_runs) if getattr(args, flag)]
    if given and "run" not in data.dims:
        raise InputError(f"--{given[0]} is for results with runs, not those of {command}")
    wanted: dict[str, list[int]] = {}
    for choice in args.select:
        axis, _, value = (word.strip() for word in choice.partition("="))
        axes = [str(dim) for dim in summaries.final(data, None)[1].dims if dim != "run"]
        if axis not in axes:
            raise catalog.unknown("axis", axis, axes)
        wanted.setdefault(axis, []).append(_position(axis, value, data[axis].values.tolist()))
    chosen = data.isel({axis: list(dict.fromkeys(places)) for axis, places in wanted.items()})
    return chosen, _COMMANDS[command], bool(given)


def _position(axis: str, text: str, labels: list[Any]) -> int:
    value: Any = text
    if isinstance(labels[0], bool):
        value = {"true": True, "false": False}.get(text.lower())
    elif not isinstance(labels[0], str):
        value = options.numbers(f"--select {axis}", text)[0]
    if value not in labels:
        raise catalog.unknown(axis, text, list(map(str, labels)))
    return labels.index(value)


def run_plot(args: argparse.Namespace) -> None:
    if args.out and args.out.suffix[1:].lower() not in _IMAGES:
        raise InputError(f"--out must be a file that ends in .png, .pdf or .svg, not {args.out}")
    data, module, custom = _read(args, ("against", "log"))
    if args.no_bounds:
        data = data.drop_vars([name for name in data if name.endswith("_bound")])
    ((name, draw),) = module.FIGURES.items()
    if custom:
        figure = sweep.FIGURES["sweep.png"](data, args.measure, args.against, args.log)
    else:
        figure = draw(data)
    folder = args.results if args.results.is_dir() else args.results.parent
    file = args.out or (folder / name).with_suffix(f".{args.format}")
    store.write_figure(file, figure)
    print(f"Saved {file}")


def run_report(args: argparse.Namespace) -> None:
    if args.out and args.out.suffix.lower() not in _TABLES:
        raise InputError(
            f"--out must be a file that ends in .md, .tex, .txt or .csv, not {args.out}"
        )
    style = args.format or _TABLES[args.out.suffix.lower() if args.out else ".md"]
    data, module, _ = _read(args, ("baseline", "columns"))
    if "run" not in data.dims:
        table = module.summary(data) if hasattr(module, "summary") else data.to_dataframe()
        text = store.as_csv(table) if style == "csv" else tables.plain(table, style)
    elif style == "csv":
        text = store.as_csv(summaries.summarize(data, measure=args.measure, baseline=args.baseline))
    else:
        text = tables.report(data, style, args.measure, args.baseline, args.columns)
    if args.out:
        store.write_whole(args.out, f"{text.rstrip()}\n".encode())
    print(f"Saved {args.out}" if args.out else text.rstrip())
