"""What the engine knows of the MDP, and how much of it reaches the learner."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core.checks import InputError
from jaxstruct._core.pytree import PyTree
from jaxstruct._core.status import Status
from jaxstruct._learners.protocol import Briefing, Learner
from jaxstruct._mdp.model import MDP, unit_rewards
from jaxstruct._mdp.solve import Solution, solve
from jaxstruct._structure.classes import exact_classes
from jaxstruct._structure.profiles import sort_profiles

_SECRETS = ("classes", "profiles", "rewards", "policy")


class Truth(PyTree):
    """The part that is the same for every run in one MDP."""

    mdp: MDP
    gain: Array
    gaps: Array
    classes: Array | None
    status: Array


def find_truth(mdp: MDP, *, with_classes: bool) -> Truth:
    solution = solve(mdp)
    return Truth(
        mdp=mdp,
        gain=solution.gain,
        gaps=solution.gaps,
        classes=exact_classes(mdp) if with_classes else None,
        status=_status(solution),
    )


@jax.jit
def _status(solution: Solution) -> Array:
    return jnp.select(
        [jnp.isnan(solution.gain), ~solution.converged, ~solution.constant_gain],
        [int(Status.INVALID_MDP), int(Status.GAIN_NOT_CONVERGED), int(Status.GAIN_NOT_CONSTANT)],
        int(Status.OK),
    ).astype(jnp.int32)


def brief(key: Array, truth: Truth, learner: Learner) -> Briefing:
    told, mdp = learner.told(), truth.mdp
    if isinstance(told, str) or not set(told) <= set(_SECRETS):
        raise InputError(f"told() must return a tuple of names among {_SECRETS}, not {told!r}")
    return Briefing(
        n_states=mdp.n_states,
        n_actions=mdp.n_actions,
        classes=truth.classes if "classes" in told else None,
        profiles=sort_profiles(key, mdp).states if "profiles" in told else None,
        rewards=unit_rewards(mdp) if "rewards" in told else None,
        policy=truth.gaps.argmin(-1).astype(jnp.int32) if "policy" in told else None,
    )
