"""Applies Gymnasium's wrappers to a table of outcomes, or refuses those that no table can hold."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from jaxstruct._core import InputError

if TYPE_CHECKING:
    import gymnasium

Value = TypeVar("Value")
Result = TypeVar("Result")

# These override `step` or `reset`, but only to check, record, render or restart.
_HARMLESS = (
    "Autoreset HumanRendering OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics RecordVideo "
    "RenderCollection TimeLimit AddWhiteNoise ObstructView"
)


class Wrapping(NamedTuple):
    """What the user of a wrapped environment sees, in the terms of the unwrapped one."""

    actions: list[int]  # the unwrapped action that each of the user's stands for
    observations: list[object]  # of each state
    rewards: dict[float, float]  # what each reward becomes


def wrapping_of(env: object, plain: Wrapping) -> Wrapping:
    """Pass the unwrapped environment's `plain` terms out through each wrapper of `env`."""
    if getattr(env, "unwrapped", env) is env:
        return plain
    import gymnasium

    if not isinstance(env, gymnasium.Wrapper):
        raise _refusal(env, "is not one of Gymnasium's")
    inner, kind = wrapping_of(env.env, plain), type(env)
    parts = (gymnasium.RewardWrapper, gymnasium.ObservationWrapper, gymnasium.ActionWrapper)
    bases = [
        gymnasium.Wrapper,
        *parts,
        *(getattr(gymnasium.wrappers, x, None) for x in _HARMLESS.split()),
    ]
    for method in ("step", "reset"):
        if not any(getattr(kind, method) is getattr(base, method, None) for base in bases):
            raise _refusal(env, f"has its own {method}()")
    if isinstance(env, gymnasium.RewardWrapper):
        paid = _mapped(env, lambda reward: float(env.reward(reward)), list(inner.rewards.values()))
        inner = inner._replace(rewards=dict(zip(inner.rewards, paid, strict=True)))
    if isinstance(env, gymnasium.ActionWrapper):
        inner = inner._replace(actions=_actions(env, inner.actions))
    if isinstance(env, gymnasium.ObservationWrapper):
        seen = _mapped(env, env.observation, inner.observations)
        if len(set(map(_content, seen))) < len(seen):
            raise _refusal(env, "shows two states alike")
        inner = inner._replace(observations=seen)
    return inner


def _actions(wrapper: "gymnasium.ActionWrapper", inner: list[int]) -> list[int]:
    from gymnasium.spaces import Discrete

    outside, inside = wrapper.action_space, wrapper.env.action_space
    if not (isinstance(outside, Discrete) and isinstance(inside, Discrete)):
        raise _refusal(wrapper, "takes actions that are not Discrete")
    passed = _mapped(wrapper, wrapper.action, (outside.start + np.arange(outside.n)).tolist())
    if not all(map(inside.contains, passed)):
        raise _refusal(wrapper, "passes on an action that does not exist")
    return [inner[action - inside.start] for action in passed]


def _mapped(
    wrapper: object, function: Callable[[Value], Result], values: list[Value]
) -> list[Result]:
    """Apply a wrapper's function, several times over, to see that it has no memory or chance."""
    results = [function(value) for value in values]
    for _ in range(1 + 256 // len(values)):
        for value, result in zip(values[::-1], results[::-1], strict=True):
            if _content(function(value)) != _content(result):
                raise _refusal(wrapper, "does not always map the same value alike")
    return results


def _content(value: object) -> str | bytes:
    return repr(value) if isinstance(value, dict | tuple) else np.asarray(value).tobytes()


def _refusal(wrapper: object, cause: str) -> InputError:
    return InputError(
        f"the wrapper {type(wrapper).__name__} {cause}, so the environment's table of transitions "
        "does not describe it; remove it, or pass env.unwrapped to ignore all wrappers"
    )
