"""What the engine knows of the MDP, and the part of that which a learner is told."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._core import Compensated, InputError, PyTree, static
from jaxstruct._core.checks import is_traced
from jaxstruct._mdp.engine.sampler import distinct_thresholds
from jaxstruct._mdp.model import MDP, centred, is_valid, mask_of, offset_of, unit_rewards
from jaxstruct._mdp.protocol import Briefing, Learner
from jaxstruct._mdp.ragged import RowSizes, row_sizes
from jaxstruct._mdp.solvers.average import Solution, solve_with
from jaxstruct._mdp.structure.profiles import exact_classes, sort_profiles
from jaxstruct._runtime.status import Status, raise_for

_ORACLE_FIELDS = ("classes", "profiles", "rewards", "policy")


class GroundTruth(PyTree):
    """The MDP and its solution, which all runs in it share."""

    mdp: MDP
    gain: Compensated  # less the MDP's offset
    gaps: Array
    mask: Array | None  # the available actions, unless all are known to be
    classes: Array | None
    status: Array
    levels: Array | None = None  # the sampler's distinct thresholds
    row_sizes: RowSizes | None = static(None)

    def exact_gain(self) -> float:
        offset = offset_of(self.mdp)
        return float(self.gain.high) + (offset.exact() if offset else 0)


def find_truth(mdp: MDP, with_classes: bool) -> GroundTruth:
    """Solve the MDP. Raise if its regret is not defined, unless it is traced."""
    fixed = lax.stop_gradient(mdp) if is_traced(mdp) else mdp  # a run refuses derivatives itself
    solution, (error,) = solve_with(centred(fixed), (("gain_error", (), float),))
    status, classes = _status(mdp, solution), exact_classes(mdp) if with_classes else None
    raise_for(status)
    return GroundTruth(
        mdp=mdp,
        gain=Compensated(solution.gain, error),
        gaps=solution.gaps,
        mask=mask_of(mdp),
        classes=classes,
        status=status,
        levels=distinct_thresholds(mdp),
        row_sizes=row_sizes(mdp),
    )


@jax.jit
def _status(mdp: MDP, solution: Solution) -> Array:
    return jnp.select(
        [~is_valid(mdp), ~solution.converged, ~solution.constant_gain],
        [int(Status.INVALID_MDP), int(Status.GAIN_NOT_CONVERGED), int(Status.GAIN_NOT_CONSTANT)],
        int(Status.OK),
    ).astype(jnp.int32)


def make_briefing(key: Array, truth: GroundTruth, learner: Learner) -> Briefing:
    told, mdp = learner.told(), truth.mdp
    if isinstance(told, str) or not set(told) <= set(_ORACLE_FIELDS):
        raise InputError(
            f"told() must return a tuple of names among {_ORACLE_FIELDS}, not {told!r}"
        )
    return Briefing(
        n_states=mdp.n_states,
        n_actions=mdp.n_actions,
        available=jnp.ones(truth.gaps.shape, bool) if truth.mask is None else truth.mask,
        classes=truth.classes if "classes" in told else None,
        profiles=sort_profiles(key, mdp).states if "profiles" in told else None,
        rewards=unit_rewards(mdp) if "rewards" in told else None,
        policy=truth.gaps.argmin(-1).astype(jnp.int32) if "policy" in told else None,
    )
