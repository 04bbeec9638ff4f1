"""The `sensitivity` and `tune` commands, which vary the parameters of one algorithm."""

import argparse
import itertools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jaxstruct._cli import options
from jaxstruct._core import checks, limits, names
from jaxstruct._families import FAMILIES
from jaxstruct._gradients import tuning
from jaxstruct._gradients.expected import DEFAULTS, sensitivity
from jaxstruct._io import results
from jaxstruct._mdp.family import MDPS
from jaxstruct._mdp.model import identity
from jaxstruct._report.gradients import SENSITIVITY, TUNING, TUNING_FIGURES
from jaxstruct._runtime.family import Family, Search

_BY_WORD = {family.command: family for family in FAMILIES if not family.takes_mdp}
_SETTINGS = list(dict.fromkeys(name for x in FAMILIES for name in x.gradient_settings))
_PARAMETERS = list(dict.fromkeys(name for family in FAMILIES for name in family.searches))


def add_parser(commands: Any) -> None:
    grid = commands.add_parser(
        "sensitivity",
        help="how a result depends on delta and alpha",
        description="An expected result and its derivatives, with standard errors, over a grid.",
    )
    search = commands.add_parser(
        "tune",
        help="search for a better delta or alpha",
        description="Follow the gradient of an expected result, and report it on fresh seeds.",
        epilog=f"Note: {tuning.DELTA_WARNING}.",
    )
    for parser, command in ((grid, _sensitivity), (search, _tune)):
        add = parser.add_argument
        add("env", metavar="ENV", help=f"an MDP as for regret, or one of {', '.join(_BY_WORD)}")
        add("learner", metavar="LEARNER", help="a learner, a variant or a policy")
        for name in _SETTINGS:
            known = {x: _defaults(x)[name] for x in FAMILIES if name in x.gradient_settings}
            kind = str if isinstance(next(iter(known.values())), str) else float
            add(options.flag(name), type=kind, help=_by_family(known))
        add("--seed", type=int, default=0, help="the seed of all runs (default 0)")
        add("--radius-scale", type=float, default=1.0, help="multiplies the radii (default 1)")
        add("--measure", help=_by_family({x: ", or ".join(x.measures) for x in FAMILIES}))
        options.add_setting(parser, "tail", DEFAULTS["tail"], "average this share of worst runs")
        options.add_setting(parser, "width", DEFAULTS["width"], "of the finite difference")
        options.add_file_options(parser)
        options.add_output(parser)
        parser.set_defaults(command=command, tail=DEFAULTS["tail"], width=DEFAULTS["width"])
    add, pair = search.add_argument, {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")}
    for name in _PARAMETERS:
        known = {x: x.searches[name] for x in FAMILIES if name in x.searches}
        grids, starts, bounds = ({x: own[i] for x, own in known.items()} for i in range(3))
        grid.add_argument(options.flag(name), help=f"a list like 1,2,4; {_by_family(grids)}")
        add(options.flag(name), type=float, help=f"its value or start; {_by_family(starts)}")
        add(options.flag(f"{name}_bounds"), help=_by_family(bounds), **pair)
    add("--tune", nargs="+", choices=_PARAMETERS, help="default alpha if there is one")
    options.add_setting(search, "steps", tuning.STEPS, "of the optimiser")
    options.add_setting(search, "learning_rate", tuning.LEARNING_RATE, "Adam's first")
    search.set_defaults(steps=tuning.STEPS, learning_rate=tuning.LEARNING_RATE)


def _by_family(defaults: dict[Family, Any]) -> str:
    return "default " + "; ".join(f"{x} for {family.name}" for family, x in defaults.items())


def _defaults(family: Family) -> dict[str, Any]:
    """The defaults of the family's flags, as they would be typed."""
    usual = family.defaults() | DEFAULTS
    own = {name: usual[name] if x is None else x for name, x in family.gradient_settings.items()}
    return {name: ",".join(map(str, x)) if isinstance(x, list) else x for name, x in own.items()}


class _Problem(NamedTuple):
    family: Family
    environment: Any
    function: Any  # makes the algorithm from `settings` and the varied parameters
    settings: dict[str, Any]
    searches: dict[str, Search]  # of the parameters that the algorithm has
    options: dict[str, Any]  # the keyword arguments of `expected`
    record: dict[str, Any]

    def algorithm(self, **varied: float) -> Any:
        own = {name: value for name, value in varied.items() if name in self.searches}
        return names.call(self.function, **self.settings, **own)


def _read_problem(args: argparse.Namespace) -> _Problem:
    family = _BY_WORD.get(args.env.lower(), MDPS)
    name = names.look_up("learner", args.learner, family.algorithms)
    function, typed = family.algorithms[name], _defaults(family)
    searches = {
        parameter: search
        for parameter, search in family.searches.items()
        if parameter in names.parameters(function) and name in (search.algorithms or [name])
    }
    if not searches:
        raise checks.InputError(f"{name} has no delta to vary; sweep its parameters instead")
    if args.radius_scale != 1 and "radius_scale" not in names.parameters(function):
        options.warn_unused(["radius_scale"], name)
    unused = {*_SETTINGS, *_PARAMETERS, *([] if family.takes_mdp else options.FILE_OPTIONS)}
    for key in sorted(unused - {*typed, *searches}):
        if getattr(args, key) is not None and key in _PARAMETERS:
            raise checks.InputError(f"{name} has no {key} to vary")
        if getattr(args, key) is not None:
            raise checks.InputError(f"{options.flag(key)} does not apply to {args.env}")
    typed |= {key: getattr(args, key) for key in typed if getattr(args, key) is not None}
    typed |= {key: getattr(args, key) for key in ("seed", "radius_scale", "tail", "width")}
    settings = {
        key: setting.default
        for key, setting in family.settings.items()
        if not (setting.needs or setting.kind)
    }
    settings |= {key: options.read_setting(family, key, x) for key, x in typed.items()}
    checks.whole_number("--runs", settings["runs"], 2, limits.RUNS)
    settings["measure"] = args.measure or next(iter(family.measures))
    if family.takes_mdp:
        settings["env"] = options.mdp(args.env, args, settings["horizon"])
    env = family.environment(settings)
    call = {key: settings[key] for key in ("horizon", "runs", *DEFAULTS) if key in settings}
    record = {
        "env": options.title(args.env),
        "env_sha256": results.digest(identity(env) if family.takes_mdp else env),
        "learner": name,
    }
    call, record = call | {"schedule": args.schedule}, record | typed | call
    return _Problem(family, env, function, settings, searches, call, record)


def _sensitivity(args: argparse.Namespace) -> None:
    problem, key, grid = _read_problem(args), jax.random.key(args.seed), {}
    for name, search in problem.searches.items():
        text = getattr(args, name)
        grid[name] = sorted(set(options.numbers(f"--{name}", text) if text else search.grid))
    points = (dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values()))
    algorithms = [problem.algorithm(**point) for point in points]
    record = {"command": "sensitivity", **problem.record, **grid}
    folder = options.open_folder(args, record, SENSITIVITY)

    rows = []
    for algorithm in tqdm(algorithms, unit="setting", disable=args.json, delay=1e-3):
        found = sensitivity(key, problem.environment, algorithm, wrt=list(grid), **problem.options)
        rows.append({"value": found.value, "se": found.value_se})
        for name in grid:
            rows[-1][f"d_{name}"] = found.derivative[name]
            rows[-1][f"d_{name}_se"] = found.derivative_se[name]
    shape = [len(values) for values in grid.values()]
    variables = {x: (list(grid), np.reshape([float(r[x]) for r in rows], shape)) for x in rows[0]}
    options.publish(args, SENSITIVITY, results.labelled(variables, grid, record), folder)


def _tune(args: argparse.Namespace) -> None:
    problem, start, bounds = _read_problem(args), {}, {}
    for name, search in problem.family.searches.items():
        start[name] = search.start if getattr(args, name) is None else getattr(args, name)
        bounds[name] = getattr(args, f"{name}_bounds") or search.bounds
    bounds = {name: bounds.get(name) for name in args.tune or list(problem.searches)[-1:]}
    algorithm = problem.algorithm(**start)
    steps = checks.whole_number("--steps", args.steps, 1, tuning.MOST_STEPS)
    checks.non_negative("--learning-rate").check(args.learning_rate)
    record = {"command": "tune", **problem.record, **start, "bounds": bounds, "steps": steps}
    record["learning_rate"] = args.learning_rate
    folder = options.open_folder(args, record, TUNING)

    key, optimizer = jax.random.key(args.seed), tuning.default_optimizer(steps, args.learning_rate)
    call: dict = problem.options | {"bounds": bounds, "steps": steps, "optimizer": optimizer}
    with tqdm(total=steps, disable=args.json, delay=1e-3) as bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", tuning.DELTA_WARNING)  # the report says it
        tuned = tuning.tune(key, problem.environment, algorithm, progress=bar.update, **call)
    variables = {name: ("step", np.asarray(path)) for name, path in tuned.path.items()}
    variables["value"] = ("step", np.append(tuned.values, tuned.value))
    data = results.labelled(variables, {"step": np.arange(steps + 1)}, record)
    data.attrs.update({name: float(getattr(tuned, name)) for name in TUNING_FIGURES})
    options.publish(args, TUNING, data, folder)
