"""The `colme` command on logged samples."""

import argparse
import json
from typing import Any

import numpy as np

from jaxstruct import colme
from jaxstruct._app import catalog, options, store, tables
from jaxstruct._app.sheets import load_samples
from jaxstruct._colme import online
from jaxstruct._core import checks, limits

FIGURES = options.figures("estimates.png", "maps:estimates_figure")
_SHOWN = 12  # peers in a row of the table


def run(args: argparse.Namespace, names: list[str], graph_for: Any) -> None:
    """`graph_for` gives the edges for a number of agents, or None if no variant needs them."""
    if "oracle" in names:
        raise checks.InputError("the oracle must be told the true means, which --data lacks")
    agents, table = load_samples(args.data)
    checks.within_limit("the number of agents in --data", len(agents), limits.DENSE_AGENTS)
    edges = graph_for(len(agents))
    settings = {name: getattr(args, name) for name in ("sigma", "delta", "eta", "radius_scale")}
    study = {
        "command": "samples",
        "variant": names,
        "data": options.title(str(args.data)),
        **settings,
    }
    study["data_sha256"] = store.digest(table, json.dumps(agents).encode(), edges)
    states = [
        colme.init(catalog.make_variant(name, **settings, edges=edges), len(agents))
        for name in names
    ]
    colme.from_samples(table).check(len(table), checks.floats(args.sigma))
    folder = options.open_folder(args, study, FIGURES)

    states = [online.replay(state, table)[0] for state in states]
    variables = {
        "estimate": (("variant", "agent"), np.stack([state.estimates for state in states])),
        "local_mean": ("agent", table.mean(0)),
        "is_peer": (("variant", "agent", "peer"), np.stack(list(map(_peers, names, states)))),
    }
    data = store.labelled(variables, {"variant": names, "agent": agents, "peer": agents}, study)
    if args.json:
        print(_as_json(data))
    else:
        print(f"{study['data']}: {len(agents):,} agents, {len(table):,} samples each\n")
        print(tables.plain(summary(data, _SHOWN), "text", digits=6), flush=True)
    options.save(args, folder, data, summary(data))


def _peers(name: str, state: online.State) -> np.ndarray:
    """[agent, peer], without the agent itself."""
    size = state.estimates.size
    mask = np.zeros((size, size), bool)
    if name in catalog.GRAPH_VARIANTS:
        one, other = np.asarray(colme.peers(state)).T
        mask[one, other] = mask[other, one] = True
    elif name != "local":
        mask = np.asarray(colme.peers(state)).T & ~np.eye(size, dtype=bool)
    return mask


def _named_peers(data: Any) -> list[list[str]]:
    rows = data["is_peer"].values.reshape(-1, data.sizes["peer"])
    return [data["peer"].values[row].tolist() for row in rows]


def summary(data: Any, most: int | None = None) -> Any:
    table = data[["estimate", "local_mean"]].to_dataframe(["variant", "agent"])
    table["peers"] = [tables.abridged(peers, most, ", ") for peers in _named_peers(data)]
    return table


def _as_json(data: Any) -> str:
    found: dict[str, dict] = {}
    rows = summary(data)["estimate"].items()
    for ((variant, agent), estimate), peers in zip(rows, _named_peers(data), strict=True):
        found.setdefault(variant, {})[agent] = {"estimate": float(estimate), "peers": peers}
    return json.dumps({"variants": found})
