"""The `classes` command: the classes that a log supports, or those of a known environment."""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxstruct._cli import options
from jaxstruct._core import checks
from jaxstruct._io import results
from jaxstruct._io.csv_files import COLUMNS, load_log
from jaxstruct._io.environments import map_of
from jaxstruct._mdp import radii
from jaxstruct._mdp.family import MDPS
from jaxstruct._mdp.structure.clustering import ALPHA, approx_equivalence
from jaxstruct._mdp.structure.pooling import pool
from jaxstruct._mdp.structure.profiles import exact_classes, sort_profiles, sorted_weights
from jaxstruct._report.classes import CLASSES


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "classes",
        help="find equivalent pairs in a log, or map those of an environment",
        description="Cluster logged transitions in the setting of Theorem 8 of Asadi (2022), or "
        "find an environment's exact classes. --out draws the class map.",
    )
    add = parser.add_argument
    add(
        "source", metavar="LOG|ENV", help=f"a .csv with the columns {', '.join(COLUMNS)}, or an MDP"
    )
    add("--delta", type=float, default=radii.DEFAULT_DELTA, help="the risk (default %(default)s)")
    add("--alpha", type=float, default=np.inf, help="merge only if counts are within this factor")
    add("--exact-labels", action="store_true", help="tell apart labels like a and A, or 1 and 1.0")
    options.add_file_options(parser)
    options.add_output(parser, schedule=False)
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    checks.DELTA.check(args.delta)
    ALPHA.check(args.alpha)
    is_log = Path(args.source).suffix.lower() in (".csv", ".tsv")
    data = _from_log(args) if is_log else _from_environment(args)
    options.publish(args, CLASSES, data, options.open_folder(args, results.study_of(data), CLASSES))
    if not (is_log or args.out or args.json):
        print("\nAdd --out FOLDER to draw the class map.")


def _dataset(
    labels: np.ndarray, by_pair: dict[str, Any], names: dict[str, Any], study: dict[str, Any]
) -> Any:
    """Label the results. Each class takes its figures from its first member; −1 means no class."""
    found, members = np.unique(labels, return_index=True)
    members = np.sort(members[found >= 0])
    number = np.full(labels.size + 1, -1)
    number[labels.ravel()[members]] = np.arange(members.size)
    variables: dict = {"label": (("state", "action"), number[labels])}
    for name, table in by_pair.items():
        own = np.asarray(table).reshape(labels.size, *np.shape(table)[2:])[members]
        variables[name] = (("class", "rank")[: own.ndim], own)
    coordinates = {**names, "class": np.arange(members.size)}
    return results.labelled(variables, coordinates, {"command": "classes", **study})


def _from_environment(args: argparse.Namespace) -> Any:
    mdp = options.mdp(args.source, args, MDPS.settings["horizon"].default)
    study = {"env": options.title(args.source), "env_sha256": results.digest(mdp)}
    by_pair = {"profile": sorted_weights(mdp.probabilities), "reward": mdp.rewards}
    names = {"state": np.arange(mdp.n_states), "action": np.arange(mdp.n_actions)}
    data = _dataset(np.asarray(exact_classes(mdp)), by_pair, names, study)
    if (cells := map_of(args.source)) is not None:
        data.attrs["map"] = "\n".join(map("".join, cells))
    return data


def _from_log(args: argparse.Namespace) -> Any:
    states, actions, counts = load_log(
        options.path(args.source), args.reward_range, args.exact_labels
    )
    key, visits, delta = jax.random.key(0), np.asarray(counts.visits), args.delta
    labels = approx_equivalence(
        key, counts, delta=delta, alpha=args.alpha, weighted=True, delta_split=1
    )
    estimate, (low, high) = pool(counts, labels, sort_profiles(key, counts)), counts.reward_range
    by_pair = {
        "samples": estimate.visits,
        "profile": estimate.probabilities,
        "radius": radii.weighted_transition(visits, labels, len(states), delta, visits.size),
        "reward": low + (high - low) * estimate.rewards,
        "reward_radius": (high - low) * radii.reward(estimate.visits, delta, visits.size),
    }
    study = {"log": options.title(args.source), "delta": delta, "alpha": args.alpha}
    study["log_sha256"] = results.digest(counts, json.dumps([states, actions]).encode())
    names = {"state": states, "action": actions}
    data = _dataset(np.where(visits > 0, labels, -1), by_pair, names, study)
    data["visits"] = ("state", "action"), visits
    fewest = visits[visits > 0].min()
    data.attrs["profile_gap"] = 4 * float(radii.transition(fewest, len(states), delta, visits.size))
    data.attrs["reward_gap"] = 4 * float((high - low) * radii.reward(fewest, delta, visits.size))
    data.attrs["reward_span"] = float(high - low)
    return data
