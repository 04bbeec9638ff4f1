"""The `colme` command."""

import argparse
import json
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

from jaxstruct import colme
from jaxstruct._app import catalog, options, samples, store, summaries
from jaxstruct._app.cells import Grid
from jaxstruct._app.edges import load_edges
from jaxstruct._app.families import colme_cell
from jaxstruct._app.team import Team
from jaxstruct._colme.graphs import DEFAULT_DEGREE
from jaxstruct._colme.simulate import EPSILONS, check_runs, make_job
from jaxstruct._core import checks, limits

FIGURES = options.figures("colme.png", "curves:colme_figure")
_DEFAULTS: dict[str, Any] = {"means": "0.2,0.4,0.8", "sigma": 0.5, "horizon": 2500, "runs": 20}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "colme",
        help="compare ways of estimating means together",
        description="Collaborative mean estimation. The defaults are the setting of Asadi (2022).",
    )
    add = parser.add_argument
    add("variants", metavar="VARIANT", nargs="+", help=", ".join(catalog.VARIANTS))
    add("--agents", type=float, help="how many (default 200, or as many as --edges names)")
    add(
        "--means",
        default=_DEFAULTS["means"],
        help="class means; agents draw one (default %(default)s)",
    )
    add(
        "--sigma",
        type=float,
        help="the samples' standard deviation (default 0.5, except with --data)",
    )
    add(
        "--data",
        type=options.path,
        help="a CSV file of your own samples, one named column per agent",
    )
    add("--eta", type=float, default=0.0, help="the largest gap within a class (default 0)")
    options.add_common(parser, horizon=_DEFAULTS["horizon"], runs=_DEFAULTS["runs"], delta=0.001)
    graph = parser.add_mutually_exclusive_group().add_argument
    graph("--degree", type=int, help="of b-colme's and c-colme's random graph (default 10)")
    graph(
        "--edges",
        type=options.path,
        help="their graph as a file, two agent numbers a line, from 0 up",
    )
    parser.set_defaults(command=run)


def _random_graph(args: argparse.Namespace, agents: int) -> Any:
    degree = DEFAULT_DEGREE if args.degree is None else args.degree
    return colme.random_regular_graph(agents, degree, seed=args.seed)


def _on_data(args: argparse.Namespace, names: list[str], on_graph: bool) -> None:
    if args.sigma is None:
        raise checks.InputError(
            "--data needs --sigma, the samples' standard deviation or a bound on it"
        )
    for flag in ("agents", "means", "horizon", "runs"):
        if getattr(args, flag) not in (None, _DEFAULTS.get(flag)):
            raise checks.InputError(f"--{flag} is for simulated agents; --data uses the whole file")
    if args.edges:
        samples.run(args, names, lambda _: load_edges(args.edges))
    else:
        samples.run(args, names, lambda agents: _random_graph(args, agents) if on_graph else None)


def _agents_and_edges(args: argparse.Namespace) -> tuple[int, np.ndarray | None]:
    edges = args.edges and load_edges(args.edges)
    default = 200 if edges is None else int(edges.max()) + 1
    if edges is not None and args.agents is None and edges.min() > 0:
        raise checks.InputError(
            f"{args.edges} never names agent 0; number agents from 0, or if agent 0 has no "
            f"neighbour, pass --agents {default}"
        )
    count = default if args.agents is None else args.agents
    return checks.whole_number("--agents", count, 1, limits.AGENTS), edges


def run(args: argparse.Namespace) -> None:
    settings = options.check_common(args)
    names = catalog.known_names("variant", args.variants, catalog.VARIANTS)
    on_graph = [name for name in names if name in catalog.GRAPH_VARIANTS]
    if not on_graph and (args.edges or args.degree is not None):
        raise checks.InputError("--degree and --edges are for b-colme and c-colme")
    if args.data:
        return _on_data(args, names, bool(on_graph))
    args.sigma = _DEFAULTS["sigma"] if args.sigma is None else args.sigma
    means, (agents, edges) = options.numbers("--means", args.means), _agents_and_edges(args)
    population = colme.gaussian(means, args.sigma, n_agents=agents)
    key, jobs = jax.random.key(args.seed), {}
    for name in sorted(names, key=on_graph.__contains__):  # refuse a size before drawing a graph
        if name in on_graph and edges is None:
            edges = _random_graph(args, agents)
        algorithm = catalog.make_variant(
            name, args.sigma, args.delta, eta=args.eta, radius_scale=args.radius_scale, edges=edges
        )
        jobs[name] = make_job(key, population, algorithm, args.horizon)
        check_runs(jobs[name], args.runs)
    study = {"command": "colme", "variant": names, "agents": agents, "means": means, **settings}
    study.update(sigma=args.sigma, eta=args.eta, graph_sha256=store.digest(edges))
    cells = [colme_cell(name, jobs[name], args.schedule) for name in names]
    grid = Grid({"variant": len(names)}, cells, args.runs)
    folder = options.open_folder(args, study, FIGURES)

    grid.fill(folder, Team(shared=False), quiet=args.json)
    labels = {"variant": names, **grid.coordinates(), "epsilon": list(EPSILONS)}
    data = store.labelled(
        grid.timings() | grid.variables(), labels | {"class_mean": ("class", means)}, study
    )
    data["class_size"] = data["class_size"].isel(variant=0, drop=True)
    summary = _summary(data)
    print(_as_json(summary) if args.json else _as_text(summary, study), flush=True)
    options.save(args, folder, data, summary)


def _summary(data: Any) -> Any:
    table = data[["seconds", "compile_seconds"]]
    table["final_error"] = data["error"].isel(time=-1, drop=True).astype(float).mean("run")
    for epsilon in EPSILONS:
        at = data[["conv", "conv_sd", "unsettled"]].sel(epsilon=epsilon, drop=True).astype(float)
        table[f"conv_{epsilon}"] = at["conv"].mean("run")
        table[f"se_{epsilon}"] = summaries.standard_error(at["conv"])
        table[f"sd_{epsilon}"] = ((at["conv_sd"] ** 2).mean("run") + at["conv"].var("run")) ** 0.5
        table[f"unsettled_{epsilon}"] = at["unsettled"].mean("run")
    spread = summaries.statistics(summaries.final(data, "error")[1]).drop_vars("mean")
    return table.to_dataframe().join(spread.to_dataframe().add_prefix("final_error_"))


def _as_json(summary: Any) -> str:
    fields = [*(f"conv_{e}" for e in EPSILONS), "final_error", "seconds", "compile_seconds"]
    return json.dumps({"variants": options.json_rows(summary, fields)})


def _as_text(summary: Any, study: dict[str, Any]) -> str:
    headers = ["variant", *(h for e in EPSILONS for h in (f"conv({e})", "unsettled"))]
    rows = []
    for name, row in summary.iterrows():
        rows.append([name])
        for e in EPSILONS:
            rows[-1] += [
                f"{row[f'conv_{e}']:,.1f} ± {row[f'sd_{e}']:,.1f}",
                f"{row[f'unsettled_{e}']:.0%}",
            ]
        rows[-1] += [f"{row['final_error']:.2g}", f"{row['seconds']:.2f}"]
    table = tabulate(
        rows,
        [*headers, "final error", "seconds"],
        disable_numparse=True,
        colalign=["left"] + ["right"] * 6,
    )
    return (
        f"{study['agents']:,} agents, means {', '.join(map(str, study['means']))}, "
        f"sigma {study['sigma']:g}; {study['runs']:,} runs of {study['horizon']:,} steps\n\n"
        f"{table}\n\n"
        "conv(e): the step from which an agent's error stays within e, as mean ± s.d. over agents "
        "and runs.\nAn agent still unsettled at the horizon counts as one step past it."
    )
