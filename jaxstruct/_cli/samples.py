"""The `colme` command on a user's own samples."""

import argparse
import json
from typing import Any

import numpy as np

from jaxstruct._cli import options
from jaxstruct._colme import graphs
from jaxstruct._colme.algorithms.catalog import GRAPH_VARIANTS, VARIANTS
from jaxstruct._colme.estimation.fit import CONFIDENCE, as_frame
from jaxstruct._colme.estimation.logs import Log
from jaxstruct._colme.estimation.methods import Estimates, method_of
from jaxstruct._colme.estimation.validation import held_out_errors, warn_of_losses
from jaxstruct._colme.family import COLME
from jaxstruct._colme.limits import DENSE_AGENTS
from jaxstruct._colme.simulation import online
from jaxstruct._core import checks, names
from jaxstruct._io import results
from jaxstruct._io.edges import load_edges
from jaxstruct._io.folders import Folder
from jaxstruct._io.samples import load_long, load_samples
from jaxstruct._report.samples import SAMPLES

FLAGS = ("agent", "value", "keep_columns", "exact_labels")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("your own samples").add_argument
    add("--data", type=options.path, help="a table with a column for each agent, or a long one")
    add(
        "--agent",
        action="append",
        metavar="COLUMN",
        help="of a long table: whose a row is; repeatable",
    )
    add("--value", metavar="COLUMN", help="of a long table: the samples")
    add("--keep-columns", action="store_true", help="read every column of --data as an agent")
    add("--exact-labels", action="store_true", help="keep apart agents that are spelt nearly alike")
    options.add_encoding(parser)


def read(args: argparse.Namespace) -> tuple[Log, np.ndarray, list[Any]]:
    """Return the log, its number for each agent in the order of the file, and what to hash."""
    if (args.agent is None) != (args.value is None):
        raise checks.InputError("--agent and --value go together")
    if args.agent:
        options.warn_unused(["keep_columns"] if args.keep_columns else [], "a long table")
        agents, *rows = load_long(
            args.data, args.agent, args.value, args.encoding, args.exact_labels
        )
        return (
            Log.of(np.array(agents), *rows),
            np.arange(len(agents)),
            [rows, json.dumps(agents).encode()],
        )
    options.warn_unused(["exact_labels"] if args.exact_labels else [], "a column for each agent")
    agents, table = load_samples(args.data, args.encoding, args.keep_columns)
    ordered, places = np.unique(agents, return_inverse=True)  # so that the columns' order is moot
    log = Log.of(ordered, np.tile(places, len(table)), table.ravel())
    return log, places, [table, json.dumps(agents).encode()]


def run(args: argparse.Namespace, given: dict[str, Any]) -> None:
    variants = list(dict.fromkeys(names.look_up("variant", x, VARIANTS) for x in given["variant"]))
    defaults: dict = COLME.defaults() | {"sigma": None}
    for name in ("agents", "means", "horizon", "runs", "rates"):
        if given.get(name, defaults[name]) != defaults[name]:
            raise checks.InputError(f"--{name} is for simulated agents; --data uses the whole file")
    if "sigma" in given and "estimate_sigma" in given:
        raise checks.InputError("with --data, give --sigma or --estimate-sigma, not both")
    (log, places, content), chosen = read(args), defaults | given
    edges = own_edges = None
    if "edges" in given:
        edges = load_edges(given["edges"], args.encoding)
        own_edges = places[edges] if edges.max() < places.size else edges  # which is then refused
    elif GRAPH_VARIANTS.keys() & variants:
        edges = own_edges = graphs.random_regular_graph(
            places.size, chosen["degree"], seed=chosen["seed"]
        )
    settings = {name: chosen[name] for name in ("sigma", "delta", "eta", "radius_scale")}
    taken = {name for variant in variants for name in names.parameters(VARIANTS[variant])}
    unused = sorted(settings.keys() & given.keys() - taken - {"sigma"})
    options.warn_unused(unused, ", ".join(variants))
    record: dict = {
        "command": "samples",
        "variant": variants,
        "data": options.title(str(args.data)),
    }
    record |= settings | {"data_sha256": results.digest(*content, edges)}
    methods, moments = [method_of(x, **settings, edges=own_edges) for x in variants], log.moments()
    if args.out:
        Folder(args.out, record, SAMPLES.figure_file)  # refuse it before the work
    found = [method.run(log, moments) for method in methods]
    folder = options.open_folder(args, record, SAMPLES)

    frames = [
        as_frame(log, moments, *x, CONFIDENCE).iloc[places]
        for x in zip(methods, found, strict=True)
    ]
    variables: dict[str, Any] = {
        **{
            x: (("variant", "agent"), np.stack([one[x] for one in frames]))
            for x in ("estimate", "low", "high")
        },
        **{x: ("agent", frames[0][x].to_numpy()) for x in ("local_mean", "samples")},
        "messages": ("variant", [x.messages for x in found]),
    }
    labels = {"variant": variants, "agent": log.agents[places].tolist()}
    if places.size <= DENSE_AGENTS and not all(x.algorithm.has_prior for x in methods):
        masks = np.stack([_peers(x)[np.ix_(places, places)] for x in found])
        variables["is_peer"], labels["peer"] = (
            (("variant", "agent", "peer"), masks),
            labels["agent"],
        )
    for method in methods:
        method.check_sigma(log, moments)
    if moments.freedom.any():
        warn_of_losses(errors := held_out_errors(log, moments, methods, CONFIDENCE))
        variables |= {f"held_out_{name}": ("variant", x.to_numpy()) for name, x in errors.items()}
    sizes = " to ".join(f"{x:,}" for x in np.unique([moments.counts.min(), moments.counts.max()]))
    heading = f"{record['data']}: {places.size:,} agents, {sizes} samples each"
    options.publish(args, SAMPLES, results.labelled(variables, labels, record), folder, heading)


def _peers(found: Estimates) -> np.ndarray:
    """Return the [agent, peer] mask of each agent's peers, without the agent itself."""
    mask = np.zeros((found.values.size,) * 2, bool)
    if found.state is None:
        return mask
    if (peers := np.asarray(online.peers(found.state))).dtype == bool:
        return peers.T & ~np.eye(len(mask), dtype=bool)
    mask[peers[:, 0], peers[:, 1]] = True
    return mask | mask.T
