"""The flags that `sensitivity` and `tune` share, and the problem that they describe."""

import argparse
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

import msgspec
import numpy as np

from jaxstruct._cli import options, samples
from jaxstruct._colme.family import COLME
from jaxstruct._colme.simulation.recorded import from_samples
from jaxstruct._core import InputError, checks, limits, names
from jaxstruct._families import FAMILIES
from jaxstruct._gradients.environments import PREFIX
from jaxstruct._gradients.expected import DEFAULTS
from jaxstruct._io import environments, results
from jaxstruct._mdp.family import MDPS
from jaxstruct._mdp.model import MDP, identity
from jaxstruct._runtime.family import Family, Search, Settings
from jaxstruct._study.entries import Entry, normalize_keys, read_entry
from jaxstruct._teams.family import TEAMS

_BY_WORD = {family.command.name: family for family in FAMILIES if not family.takes_mdp}
_SETTINGS = list(dict.fromkeys(name for x in FAMILIES for name in x.gradients.settings))
PARAMETERS = list(dict.fromkeys(name for family in FAMILIES for name in family.gradients.searches))
_OF_POPULATIONS = ("sigma", "rates", "share")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help=f"an MDP as for regret, or one of {', '.join(_BY_WORD)}")
    add("learner", metavar="LEARNER", help="a learner, a variant or a policy")
    for name in _SETTINGS:
        known = {x: _defaults(x)[name] for x in FAMILIES if name in x.gradients.settings}
        kind = str if isinstance(next(iter(known.values())), str) else float
        add(options.flag(name), type=kind, help=by_family(known))
    add("--set", action="append", metavar="NAME=VALUE", help="any other parameter; repeatable")
    add("--seed", type=int, default=0, help="the seed of all runs (default 0)")
    add("--radius-scale", type=float, default=1.0, help="multiplies the radii (default 1)")
    add("--measure", help=by_family({x: ", or ".join(x.gradients.measures) for x in FAMILIES}))
    options.add_setting(parser, "tail", DEFAULTS["tail"], "average this share of worst runs")
    options.add_setting(parser, "width", DEFAULTS["width"], "of the finite difference")
    options.add_file_options(parser)
    samples.add_flags(parser)
    options.add_output(parser)
    parser.set_defaults(tail=DEFAULTS["tail"], width=DEFAULTS["width"])


def by_family(defaults: Mapping[Family, object]) -> str:
    return "default " + "; ".join(f"{x} for {family.name}" for family, x in defaults.items())


def assignments(
    flag: str, words: list[str] | None, count: int | None = None
) -> dict[str, list[float]]:
    """Read words like growth=0.25,1, each with `count` numbers if that is given."""
    found = {}
    for word in words or ():
        name, _, text = word.partition("=")
        values = options.numbers(f"{flag} {name}", text) if text else []
        if not values or count not in (None, len(values)):
            raise InputError(
                f"{flag} must be like growth={'0.25' if count == 1 else '0.25,1'}, not {word!r}"
            )
        found[name] = values
    return found


def _defaults(family: Family) -> Settings:
    """The defaults of the family's flags, as they would be typed."""
    usual = family.defaults() | DEFAULTS
    own = {name: usual[name] if x is None else x for name, x in family.gradients.settings.items()}
    return {name: ",".join(map(str, x)) if isinstance(x, list) else x for name, x in own.items()}


class _Options(TypedDict, total=False):
    """The keyword arguments of `expected`."""

    horizon: int
    runs: int
    measure: str
    epsilon: float
    tail: float
    width: float
    schedule: str


class Problem(NamedTuple):
    family: Family
    entry: Entry  # makes the algorithm from `settings` and the varied parameters
    build: Callable[..., object]  # makes the environment from keyword arguments
    outer: Settings  # the environment's parameters
    settings: Settings
    options: _Options
    record: Settings

    @property
    def name(self) -> str:
        return self.entry.name

    def own(self) -> Settings:
        """Return the algorithm's parameters, with their values."""
        own = self.entry.parameters()
        if self.family is TEAMS and names.normalize(str(self.settings["sharing"])) == "learned":
            own |= {name: search.start for name, search in TEAMS.gradients.searches.items()}
        return own | {name: x for name, x in self.settings.items() if name in own}

    @property
    def searches(self) -> dict[str, Search]:
        searches = self.family.gradients.searches.items()
        return {
            name: x
            for name, x in searches
            if name in self.own() and self.name in (x.algorithms or [self.name])
        }

    def values(self) -> Settings:
        """Return the parameters of the environment, also with its prefix, and of the algorithm."""
        outer = {prefix + key: x for prefix in ("", PREFIX) for key, x in self.outer.items()}
        return outer | self.own()

    def value(self, name: str) -> object:
        if name not in (known := self.values()):
            floats = [key for key, x in (self.own() | self.outer).items() if isinstance(x, float)]
            raise InputError(
                f"{name!r} is not a float parameter here; choose from {', '.join(floats)}"
            )
        return known[name]

    def at(self, values: Mapping[str, object]) -> tuple[object, object]:
        """Return the environment, as a function of its parameters, and the algorithm."""
        for name in values:
            self.value(name)
        own = {name: x for name, x in values.items() if name in self.own()}
        outer = {name.removeprefix(PREFIX): x for name, x in values.items() if name not in own}
        settings = self.settings | own
        algorithm = self.family.gradients.algorithm(settings, self.entry.build(settings))
        return functools.partial(self.build, **self.outer | outer), algorithm


def read_problem(args: argparse.Namespace) -> Problem:
    is_team = any(getattr(args, key) is not None for key in ("agents", "sharing", "types"))
    family = _BY_WORD.get(args.env.lower(), TEAMS if is_team else MDPS)
    entry, typed = read_entry("learner", args.learner, family.algorithms, Path()), _defaults(family)
    if args.radius_scale != 1 and "radius_scale" not in entry.parameters():
        options.warn_unused(["radius_scale"], entry.name)
    unused = {*_SETTINGS, *([] if family.takes_mdp else options.FILE_OPTIONS)}
    unused |= set() if args.data else {*samples.FLAGS, "encoding"}
    for key in sorted((unused | (set() if family is COLME else {"data"})) - typed.keys()):
        if getattr(args, key) not in (None, False):
            raise InputError(f"{options.flag(key)} does not apply to {args.env}")
    typed |= {key: getattr(args, key) for key in typed if getattr(args, key) is not None}
    typed |= {key: getattr(args, key) for key in ("seed", "radius_scale", "tail", "width")}
    given = {key: x for key, (x,) in assignments("--set", args.set, 1).items()}
    settings = {key: x.default for key, x in family.settings.items() if not (x.needs or x.kind)}
    settings |= {key: options.read_setting(family, key, x) for key, x in typed.items()}
    checks.whole_number("--runs", settings["runs"], 2, limits.RUNS)
    settings["measure"] = args.measure or next(iter(family.gradients.measures))
    build, outer = (_recorded if args.data else _simulated)(args, family, settings)
    known = [*entry.parameters(), *family.settings, *outer, *(PREFIX + x for x in outer)]
    for key, value in (given := normalize_keys(given, known)).items():
        if key not in known:
            raise names.unknown("parameter", key, list(dict.fromkeys(known)))
        if key.removeprefix(PREFIX) in outer:
            outer[key.removeprefix(PREFIX)] = value
        settings[key] = value
    call = {key: settings[key] for key in ("horizon", "runs", *DEFAULTS) if key in settings}
    env = build(**outer)
    record: Settings = {
        "env": options.title(str(args.data or args.env)),
        "env_sha256": results.digest(identity(env) if isinstance(env, MDP) else env),
        "learner": entry.name,
    }
    record |= typed | call | ({"set": given} if given else {})
    own = msgspec.convert(call | {"schedule": args.schedule}, _Options)
    return Problem(family, entry, build, outer, settings, own, record)


def _simulated(
    args: argparse.Namespace, family: Family, settings: Settings
) -> tuple[Callable[..., object], Settings]:
    """Return the function that builds the environment, and its float parameters."""
    outer = {key: settings.get(key) for key in _OF_POPULATIONS if key in family.settings}
    if not family.takes_mdp:
        return lambda **values: family.gradients.environment(settings | values), outer
    function, more = environments.environment(args.env), options.file_options(args.env, args)
    outer |= {key: x for key, x in names.parameters(function).items() if isinstance(x, float)}

    def build(**values: object) -> object:
        mdp = names.call(function, horizon=settings["horizon"], **more, **values)
        return family.gradients.environment(settings | values | {"env": mdp})

    return build, outer


def _recorded(
    args: argparse.Namespace, family: Family, settings: Settings
) -> tuple[Callable[..., object], Settings]:
    """Return the user's own samples, and change the settings to score them on held-out ones."""
    for key in ("agents", "means", "horizon"):
        if getattr(args, key) is not None:
            raise InputError(f"--{key} is for simulated agents; --data uses the whole file")
    log = samples.read_log(args)
    settings["horizon"] = horizon = int(np.bincount(log.owners).max())
    settings |= {"sigma": args.sigma, "measure": args.measure or "held_out_error"}
    population = from_samples(log.by_step(horizon))
    return lambda: population, {}
