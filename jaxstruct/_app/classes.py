"""The `classes` command: the classes that a log supports, or those of a known environment."""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxstruct import radii
from jaxstruct._app import catalog, options, store, tables
from jaxstruct._app.sheets import COLUMNS, load_log
from jaxstruct._core import checks
from jaxstruct._structure.classes import exact_classes
from jaxstruct._structure.clustering import approx_equivalence
from jaxstruct._structure.pooling import pool
from jaxstruct._structure.profiles import sort_profiles, sorted_weights

FIGURES = options.figures("classes.png", "maps:classes_figure")
_SHOWN = 8  # members and ranks in a row of the table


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
    add("--delta", type=float, default=0.05, help="the risk, in (0, 1) (default %(default)s)")
    add("--alpha", type=float, default=np.inf, help="merge only if counts are within this factor")
    add(
        "--exact-labels",
        action="store_true",
        help="tell apart labels such as a and A, or 1 and 1.0",
    )
    options.add_file_options(parser)
    options.add_output(parser, schedule=False)
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    checks.DELTA.check(args.delta)
    checks.ALPHA.check(args.alpha)
    is_log = Path(args.source).suffix.lower() in (".csv", ".tsv")
    data = _from_log(args) if is_log else _from_environment(args)
    folder, table = options.open_folder(args, store.study_of(data), FIGURES), summary(data)
    print(_as_json(data) if args.json else _as_text(data, table, args), flush=True)
    options.save(args, folder, data, table)


def _dataset(
    labels: np.ndarray, by_pair: dict[str, Any], names: dict[str, Any], study: dict[str, Any]
) -> Any:
    """Each class takes its figures from its first member. The label −1 is no class."""
    found, members = np.unique(labels, return_index=True)
    members = np.sort(members[found >= 0])
    number = np.full(labels.size + 1, -1)
    number[labels.ravel()[members]] = np.arange(members.size)
    variables: dict = {"label": (("state", "action"), number[labels])}
    for name, table in by_pair.items():
        own = np.asarray(table).reshape(labels.size, *np.shape(table)[2:])[members]
        variables[name] = (("class", "rank")[: own.ndim], own)
    coordinates = {**names, "class": np.arange(members.size)}
    return store.labelled(variables, coordinates, {"command": "classes", **study})


def _from_environment(args: argparse.Namespace) -> Any:
    mdp = options.environment(args.source, args, horizon=100_000)
    study = {"env": options.title(args.source), "env_sha256": store.digest(mdp)}
    by_pair = {"profile": sorted_weights(mdp.probabilities), "reward": mdp.rewards}
    names = {"state": np.arange(mdp.n_states), "action": np.arange(mdp.n_actions)}
    data = _dataset(np.asarray(exact_classes(mdp)), by_pair, names, study)
    if (cells := catalog.map_of(args.source)) is not None:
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
    study["log_sha256"] = store.digest(counts, json.dumps([states, actions]).encode())
    names = {"state": states, "action": actions}
    data = _dataset(np.where(visits > 0, labels, -1), by_pair, names, study)
    data["visits"] = ("state", "action"), visits
    fewest = visits[visits > 0].min()
    data.attrs["profile_gap"] = 4 * float(radii.transition(fewest, len(states), delta, visits.size))
    data.attrs["reward_gap"] = 4 * float((high - low) * radii.reward(fewest, delta, visits.size))
    data.attrs["reward_span"] = float(high - low)
    return data


def _members(data: Any) -> list[list[tuple[Any, Any]]]:
    members: list[list] = [[] for _ in range(data.sizes["class"])]
    states, actions = data["state"].values.tolist(), data["action"].values.tolist()
    for (state, action), label in np.ndenumerate(data["label"].values):
        if label >= 0:
            members[label].append((states[state], actions[action]))
    return members


def summary(data: Any, most: int | None = None) -> Any:
    table = data[[name for name in data if data[name].dims == ("class",)]].to_dataframe()
    members = _members(data)
    table.insert(0, "pairs", list(map(len, members)))
    profiles = ([f"{p:.3g}" for p in row if p > 0] for row in data["profile"].values)
    table["profile"] = [tables.abridged(words, most) for words in profiles]
    table["members"] = [tables.abridged([f"({s}, {a})" for s, a in own], most) for own in members]
    return table


def _as_json(data: Any) -> str:
    figures = {name: data[name].values.tolist() for name in data if "class" in data[name].dims}
    found = [
        {"members": members, **{name: column[index] for name, column in figures.items()}}
        for index, members in enumerate(_members(data))
    ]
    gaps = {name: data.attrs[name] for name in ("profile_gap", "reward_gap") if name in data.attrs}
    return json.dumps({"classes": found, **gaps})


def _as_text(data: Any, table: Any, args: argparse.Namespace) -> str:
    parts = [
        f"{options.title(args.source)}: {data.sizes['state']:,} states, {data.sizes['action']:,} "
        f"actions, {len(table):,} classes",
        tables.plain(summary(data, _SHOWN), "text", digits=3),
    ]
    if "visits" in data:
        parts.append(_guarantee(data, args))
    elif not args.out:
        parts.append("Add --out FOLDER to draw the class map.")
    return "\n\n".join(parts)


def _guarantee(data: Any, args: argparse.Namespace) -> str:
    visits = data["visits"].values
    sure = [
        f"{what} differ by more than {data.attrs[name]:.3g}{unit}"
        for name, what, unit, most in (
            ("profile_gap", "sorted profiles", " in L1", 2),
            ("reward_gap", "mean rewards", "", data.reward_span),
        )
        if data.attrs[name] < most
    ]
    verdict = f"classes are sure to be told apart if their {' or their '.join(sure)}"
    return (
        f"The least visited pair has {visits[visits > 0].min():,} samples. By Theorem 8 at delta "
        f"{args.delta:g}, {verdict if sure else 'that is too few to be sure of any gap'}.\n"
        "Closer classes may have been merged."
        + f" {(visits == 0).sum():,} pairs were never visited, and are in no class."
        * bool((visits == 0).any())
    )
