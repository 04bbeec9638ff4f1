"""What the `sensitivity` and `tune` commands share: one algorithm, in an MDP or a population."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxstruct import colme
from jaxstruct._app import catalog, options, store
from jaxstruct._core import checks, limits
from jaxstruct._gradients.problems import COLME_MEASURES, MDP_MEASURES, WIDTH

_COLME_FLAGS = {"agents": 200, "means": "0.2,0.4,0.8", "sigma": 0.5, "eta": 0.0, "epsilon": 0.01}
_COLME_VARIANTS = [name for name in catalog.VARIANTS if name not in catalog.BASELINES]
_HAS_ALPHA = ("c-ucrl", "rr", "restricted")


def add_subject(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="an MDP as for the regret command, or the word colme")
    add("learner", metavar="LEARNER", help="a learner, or after colme a variant")
    add("--horizon", type=float, help="steps per run (default 20000; 2500 for colme)")
    add("--runs", type=float, help="seeds per evaluation (default 200; 10 for colme)")
    add("--seed", type=int, default=0, help="the seed of all runs (default 0)")
    add("--radius-scale", type=float, default=1.0, help="multiplies the radii (default 1)")
    add("--measure", choices=[*MDP_MEASURES, *COLME_MEASURES], help="default regret, or conv")
    add("--tail", type=float, default=1.0, help="average this share of worst runs (default 1)")
    add("--width", type=float, default=WIDTH, help="of the perturbation (default %(default)s)")
    options.add_file_options(parser)
    for name, default in _COLME_FLAGS.items():
        add(
            f"--{name}",
            type=str if name == "means" else float,
            help=f"for colme (default {default})",
        )
    options.add_output(parser)


class Subject(NamedTuple):
    env: Any
    build: Callable[[float, float | None], Any]  # of δ and α
    is_colme: bool
    has_alpha: bool
    call: dict[str, Any]  # the keyword arguments of `expected`
    study: dict[str, Any]


def read_subject(args: argparse.Namespace) -> Subject:
    is_colme = args.env.lower() == "colme"
    (name,) = catalog.known_names(
        "learner", [args.learner], _COLME_VARIANTS if is_colme else catalog.LEARNERS
    )
    if not is_colme and "delta" not in catalog.parameters(catalog.LEARNERS[name]):
        raise checks.InputError(f"{name} has no delta to vary; sweep its parameters instead")
    if args.alpha is not None and name not in _HAS_ALPHA:
        raise checks.InputError(f"{name} has no alpha; only {', '.join(_HAS_ALPHA)} do")
    for flag in ["reward_range", "layout"] if is_colme else _COLME_FLAGS:
        if getattr(args, flag) is not None:
            raise checks.InputError(f"--{flag.replace('_', '-')} does not apply to {args.env}")
    defaults = (
        {"horizon": 2500, "runs": 10, "measure": "conv", **_COLME_FLAGS}
        if is_colme
        else {"horizon": 20_000, "runs": 200, "measure": "regret"}
    )
    given: dict[str, Any] = {
        flag: default if getattr(args, flag) is None else getattr(args, flag)
        for flag, default in defaults.items()
    }
    given["horizon"] = checks.whole_number("--horizon", given["horizon"], 1, limits.HORIZON)
    given["runs"] = checks.whole_number("--runs", given["runs"], 2, limits.RUNS)
    checks.whole_number("--seed", args.seed, 0, 2**32 - 1)
    given.update(tail=args.tail, width=args.width)

    env: Any
    if is_colme:
        agents = checks.whole_number("--agents", given["agents"], 1, limits.AGENTS)
        env = colme.gaussian(
            options.numbers("--means", given["means"]), given["sigma"], n_agents=agents
        )
    else:
        env = options.environment(args.env, args, given["horizon"])

    def build(delta: float, alpha: Any) -> Any:
        if not is_colme:
            return catalog.make_learner(
                name, delta=delta, alpha=alpha, radius_scale=args.radius_scale
            )
        own = {"alpha": alpha} if name in _HAS_ALPHA else {}
        return catalog.VARIANTS[name](
            given["sigma"], delta, eta=given["eta"], radius_scale=args.radius_scale, **own
        )

    keywords = ("horizon", "runs", "measure", "tail", "width", "epsilon")
    call = {word: given[word] for word in keywords if word in given} | {"schedule": args.schedule}
    study = {
        "env": options.title(args.env),
        "env_sha256": store.digest(env),
        "learner": name,
        **given,
    }
    study.update(seed=args.seed, radius_scale=args.radius_scale)
    return Subject(env, build, is_colme, name in _HAS_ALPHA, call, study)


def heading(study: dict[str, Any]) -> str:
    measure = f"conv({study['epsilon']})" if study["measure"] == "conv" else study["measure"]
    worst = f" of the worst {study['tail']:.0%}" if study["tail"] < 1 else ""
    return (
        f"{study['learner']} on {study['env']}: mean {measure}{worst}, {study['horizon']:,} steps"
    )
