"""The environments and learners that the command line knows by name."""

import difflib
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from jaxstruct import colme, envs
from jaxstruct._app.npz import load_mdp
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._core.checks import InputError
from jaxstruct._learners import ucrl
from jaxstruct._learners.protocol import Learner
from jaxstruct._mdp.model import MDP

LEARNERS: dict[str, Callable[..., Learner]] = {
    "ucrl2": ucrl.ucrl2,
    "ucrl2-l": ucrl.ucrl2_l,
    "c-ucrl-known": ucrl.c_ucrl_known,
    "c-ucrl-classes": ucrl.c_ucrl_classes,
    "c-ucrl": ucrl.c_ucrl,
}

ENVIRONMENTS: dict[str, Callable[..., MDP]] = {
    "riverswim-N": envs.river_swim,
    "ergodic-riverswim-N": partial(envs.river_swim, ergodic=True),
    "two-room": envs.two_room,
    "two-room-N": envs.two_room,
    "four-room": envs.four_room,
    "four-room-N": envs.four_room,
}

GRAPH_VARIANTS: dict[str, Callable[..., Algorithm]] = {
    "b-colme": colme.b_colme,
    "c-colme": colme.c_colme,
}
BASELINES: dict[str, Callable[..., Algorithm]] = {"local": colme.local, "oracle": colme.oracle}
VARIANTS: dict[str, Callable[..., Algorithm]] = {
    "rr": partial(colme.collaborative, strategy=colme.round_robin),
    "restricted": colme.collaborative,
    "soft": partial(colme.collaborative, weighting=colme.soft_weighting),
    "aggressive": partial(colme.collaborative, weighting=colme.aggressive_weighting),
    "eta-colme": partial(colme.collaborative, weighting=colme.class_uniform_weighting),
    **BASELINES,
    **GRAPH_VARIANTS,
}


def _tidy(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _unknown(kind: str, name: str, known: Iterable[str], more: str = "") -> InputError:
    close = difflib.get_close_matches(_tidy(name), list(known), n=1)
    guess = f" (did you mean {close[0]}?)" if close else ""
    return InputError(f"unknown {kind} {name!r}{guess}; choose from {', '.join(known)}{more}")


def known_names(kind: str, names: Iterable[str], known: Iterable[str]) -> list[str]:
    """The names as the catalog spells them, each once."""
    for name in names:
        if _tidy(name) not in known:
            raise _unknown(kind, name, known)
    return list(dict.fromkeys(map(_tidy, names)))


def make_learner(name: str, *, delta: float, alpha: float, radius_scale: float) -> Learner:
    own = {"alpha": alpha} if name == "c-ucrl" else {}
    return LEARNERS[name](delta=delta, radius_scale=radius_scale, **own)


def make_variant(
    name: str,
    sigma: float,
    delta: float,
    *,
    eta: float = 0,
    radius_scale: float = 1,
    edges: Any = None,
) -> Algorithm:
    if name in BASELINES:
        return VARIANTS[name](eta=eta)
    graph = {"edges": edges} if name in GRAPH_VARIANTS else {}
    return VARIANTS[name](sigma, delta, eta=eta, radius_scale=radius_scale, **graph)


def make_environment(name: str, reward_range: list[float] | None = None) -> MDP:
    if name.lower().endswith(".npz"):
        return load_mdp(Path(name).expanduser(), reward_range)
    sized = re.fullmatch(r"(.+)-([0-9]{1,30})", _tidy(name))
    family, size = (f"{sized[1]}-N", [int(sized[2])]) if sized else (_tidy(name), [])
    if family not in ENVIRONMENTS:
        raise _unknown("environment", name, ENVIRONMENTS, " (N is a size), or an .npz file")
    if reward_range is not None:
        raise InputError(f"--reward-range is for .npz files; {name} has rewards in [0, 1]")
    return ENVIRONMENTS[family](*size)
