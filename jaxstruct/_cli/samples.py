"""The `colme` command on a user's own samples."""

import argparse
import json
from typing import Any

import numpy as np

from jaxstruct._cli import options
from jaxstruct._colme import graphs, limits, online, populations
from jaxstruct._colme.family import COLME, GRAPH_VARIANTS, VARIANTS
from jaxstruct._core import checks, names
from jaxstruct._io import results
from jaxstruct._io.edges import load_edges
from jaxstruct._io.samples import load_samples
from jaxstruct._report.colme import SAMPLES


def run(args: argparse.Namespace, given: dict[str, Any]) -> None:
    variants = list(dict.fromkeys(names.look_up("variant", x, VARIANTS) for x in args.algorithms))
    defaults = COLME.defaults()
    if "sigma" not in given:
        raise checks.InputError("--data needs --sigma, the samples' standard deviation or a bound")
    for name in ("agents", "means", "horizon", "runs"):
        if given.get(name, defaults[name]) != defaults[name]:
            raise checks.InputError(f"--{name} is for simulated agents; --data uses the whole file")
    if "oracle" in variants:
        raise checks.InputError("the oracle must be told the true means, which --data lacks")
    agents, table = load_samples(args.data, args.encoding, args.keep_columns)
    checks.within_limit("the number of agents in --data", len(agents), limits.DENSE_AGENTS)
    chosen, edges = defaults | given, None
    if "edges" in given:
        edges = load_edges(given["edges"], args.encoding)
    elif GRAPH_VARIANTS.keys() & variants:
        edges = graphs.random_regular_graph(len(agents), chosen["degree"], seed=chosen["seed"])
    settings = {name: chosen[name] for name in ("sigma", "delta", "eta", "radius_scale")}
    taken = {name for variant in variants for name in names.parameters(VARIANTS[variant])}
    options.warn_unused(
        sorted(settings.keys() & given.keys() - taken - {"sigma"}), ", ".join(variants)
    )
    record = {"command": "samples", "variant": variants, "data": options.title(str(args.data))}
    record |= settings | {"data_sha256": results.digest(table, json.dumps(agents).encode(), edges)}
    algorithms = [names.call(VARIANTS[name], **settings, edges=edges) for name in variants]
    states = [online.init(algorithm, len(agents)) for algorithm in algorithms]
    populations.from_samples(table).check(len(table), checks.floats(settings["sigma"]))
    folder = options.open_folder(args, record, SAMPLES)

    states = [online.replay(state, table)[0] for state in states]
    variables = {
        "estimate": (("variant", "agent"), np.stack([state.estimates for state in states])),
        "local_mean": ("agent", table.mean(0)),
        "is_peer": (("variant", "agent", "peer"), np.stack(list(map(_peers, variants, states)))),
    }
    labels = {"variant": variants, "agent": agents, "peer": agents}
    heading = f"{record['data']}: {len(agents):,} agents, {len(table):,} samples each"
    options.publish(args, SAMPLES, results.labelled(variables, labels, record), folder, heading)


def _peers(name: str, state: online.State) -> np.ndarray:
    """Return the [agent, peer] mask of each agent's peers, without the agent itself."""
    size = state.estimates.size
    mask = np.zeros((size, size), bool)
    if name in GRAPH_VARIANTS:
        one, other = np.asarray(online.peers(state)).T
        mask[one, other] = mask[other, one] = True
    elif name != "local":
        mask = np.asarray(online.peers(state)).T & ~np.eye(size, dtype=bool)
    return mask
