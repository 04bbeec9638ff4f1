"""The `bandit` command: a study of one bandit, from flags."""

import argparse
from typing import Any

from jaxstruct._app import catalog, options, sweep
from jaxstruct._app.study import FAMILIES
from jaxstruct._core import checks, limits


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "bandit",
        help="compare policies on a multi-armed bandit",
        description="Regret and simple regret on a Gaussian or Bernoulli bandit.",
    )
    add, defaults = parser.add_argument, FAMILIES["policy"][1]
    add("policies", metavar="POLICY", nargs="+", help=", ".join(catalog.POLICIES))
    arms = parser.add_mutually_exclusive_group().add_argument
    arms("--means", default="0.5,0.4,0.2", help="one for each arm (default %(default)s)")
    arms(
        "--hard",
        type=int,
        metavar="ARMS",
        help="the hard family of the lower bound, every best arm",
    )
    add("--rewards", choices=("gaussian", "bernoulli"), default="gaussian", help="default gaussian")
    add("--sigma", type=float, default=1.0, help="of Gaussian rewards, and in UCB (default 1)")
    add("--delta", type=float, help="UCB's risk (default 1 / horizon squared)")
    options.add_sizes(parser, horizon=defaults["horizon"], runs=defaults["runs"])
    options.add_output(parser)
    options.add_bounds(parser)
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    study = {name: getattr(args, name) for name in ("rewards", "sigma", "horizon", "runs", "seed")}
    study["policy"] = args.policies
    if args.hard is None:
        study["means"] = options.numbers("--means", args.means)
    else:
        study.update(
            hard=args.hard, best=range(checks.whole_number("--hard", args.hard, 2, limits.ARMS))
        )
    if args.delta is not None:
        study["delta"] = checks.DELTA.check(args.delta) and args.delta
    sweep.run_and_print(study, args)
