"""The environments and algorithms that commands and studies know by name."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import jax

from jaxstruct import bandits, colme, envs
from jaxstruct._app.npz import load_mdp
from jaxstruct._app.text import read_text
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._core import checks
from jaxstruct._core.checks import InputError
from jaxstruct._learners import baselines, posterior, ucrl
from jaxstruct._learners.protocol import Learner
from jaxstruct._mdp import grid
from jaxstruct._mdp.model import MDP

LEARNERS: dict[str, Callable[..., Learner]] = {
    "ucrl2": ucrl.ucrl2,
    "ucrl2-l": ucrl.ucrl2_l,
    "c-ucrl-known": ucrl.c_ucrl_known,
    "c-ucrl-classes": ucrl.c_ucrl_classes,
    "c-ucrl": ucrl.c_ucrl,
    "ucrl2b": ucrl.ucrl2b,
    "kl-ucrl": ucrl.kl_ucrl,
    "ucrl3": ucrl.ucrl3,
    "c-ucrl3-known": ucrl.c_ucrl3_known,
    "psrl": posterior.psrl,
    "c-psrl-known": posterior.c_psrl_known,
    "random": baselines.random_play,
    "optimal": baselines.optimal_play,
}


def _random_mdp(
    states: int,
    actions: int,
    *,
    env_seed: int = 0,
    n_classes: int | None = None,
    width: int = 3,
    bernoulli: bool = False,
) -> MDP:
    key = jax.random.key(checks.whole_number("env_seed", env_seed, 0, 2**32 - 1))
    return envs.random_mdp(key, states, actions, n_classes, width=width, bernoulli=bernoulli)


ENVIRONMENTS: dict[str, Callable[..., MDP]] = {
    "riverswim-N": envs.river_swim,
    "ergodic-riverswim-N": partial(envs.river_swim, ergodic=True),
    "two-room": envs.two_room,
    "two-room-N": envs.two_room,
    "four-room": envs.four_room,
    "four-room-N": envs.four_room,
    "random-NxN": _random_mdp,
    "hard-N": envs.hard_mdp,
}
OTHER_ENVIRONMENTS = "gym:NAME, an .npz file, or a map in a .txt or .map file"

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
POLICIES: dict[str, Callable[..., bandits.Policy]] = {
    "ucb": bandits.ucb,
    "uniform": bandits.uniform_exploration,
}


def _tidy(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def nearest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.strip().lower(), list(known), n=1)), None)


def unknown(kind: str, name: str, known: Iterable[str], more: str = "") -> InputError:
    guess = f" (did you mean {close}?)" if (close := nearest(name, known)) else ""
    return InputError(f"unknown {kind} {name!r}{guess}; choose from {', '.join(known)}{more}")


def known_names(kind: str, names: Iterable[str], known: Iterable[str]) -> list[str]:
    """The names as the catalog spells them, each once."""
    for name in names:
        if _tidy(name) not in known:
            raise unknown(kind, name, known)
    return list(dict.fromkeys(map(_tidy, names)))


def parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """The arguments that can be given by name, with their defaults."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def call(function: Callable[..., Any], **settings: Any) -> Any:
    """Pass a function the settings that it has a parameter for."""
    own = parameters(function)
    return function(**{name: value for name, value in settings.items() if name in own})


def make_learner(name: str, **settings: Any) -> Learner:
    return call(LEARNERS[name], **settings)


def make_variant(name: str, sigma: float, delta: float, **settings: Any) -> Algorithm:
    return call(VARIANTS[name], sigma=sigma, delta=delta, **settings)


def _sized(name: str) -> tuple[str, list[int]]:
    sized = re.fullmatch(r"(.+)-([0-9]{1,30}(x[0-9]{1,30})?)", _tidy(name))
    sizes = [int(size) for size in sized[2].split("x")] if sized else []
    return f"{sized[1]}-{'x'.join('N' * len(sizes))}" if sized else _tidy(name), sizes


def map_of(name: str, folder: Path = Path()) -> Any:
    """The cells of a grid world, or None for another kind of environment."""
    family, size = _sized(name)
    if name.lower().endswith((".txt", ".map")):
        file = folder / Path(name).expanduser()
        text = read_text(file, grid.LONGEST_TEXT)
        try:
            return grid.read_map(text)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    if family in ENVIRONMENTS and "room" in family:
        return grid.read_map(grid.room_map(*size or [7], four="four" in family))
    return None


def environment(name: str, folder: Path = Path()) -> Callable[..., MDP]:
    """A function of the environment's options. Files are looked for in `folder`."""
    if name.lower().startswith("gym:"):
        return partial(envs.from_gymnasium, name[4:].strip())
    if name.lower().endswith(".npz"):
        return partial(load_mdp, folder / Path(name).expanduser())
    if (cells := map_of(name, folder)) is not None:
        return partial(grid.grid_mdp, cells, bernoulli=False)
    family, size = _sized(name)
    if family not in ENVIRONMENTS:
        raise unknown("environment", name, ENVIRONMENTS, f" (N is a size), {OTHER_ENVIRONMENTS}")
    return partial(ENVIRONMENTS[family], *size)


def environment_name(name: str) -> str:
    """As the catalog spells it, if it is there."""
    return _tidy(name) if _sized(name)[0] in ENVIRONMENTS else name.strip()


def make_environment(name: str, horizon: int = 1, **file_options: Any) -> MDP:
    build = environment(name)
    given = {option: value for option, value in file_options.items() if value is not None}
    for option in given.keys() - parameters(build).keys():
        raise InputError(f"--{option.replace('_', '-')} is for .npz files, not for {name}")
    return call(build, horizon=horizon, **given)
