"""Turn the arguments of a simulation into checked input for `run_once`."""

import math
from typing import Any

import jax.numpy as jnp

from jaxstruct._core import checks, limits
from jaxstruct._core.checkpoints import Checkpoints, checkpoint_times
from jaxstruct._core.status import raise_for
from jaxstruct._engine.run import Request
from jaxstruct._engine.truth import Truth, find_truth
from jaxstruct._learners.planner import Planner
from jaxstruct._learners.protocol import Learner
from jaxstruct._mdp.model import MDP


def make_request(
    mdp: MDP,
    horizon: float,
    checkpoints: Checkpoints,
    coverage: bool = False,
    misclustering: bool = False,
    trace: bool | int = False,
    certificates: bool = False,
) -> Request:
    steps = checks.whole_number("horizon", horizon, 1, limits.HORIZON)
    return Request(
        times=jnp.asarray(checkpoint_times(checkpoints, steps), jnp.int32),
        coverage=bool(coverage),
        misclustering=bool(misclustering),
        trace_length=_trace_length(trace or bool(certificates), mdp, steps),
        certificates=bool(certificates),
    )


def _trace_length(trace: bool | int, mdp: MDP, horizon: int) -> int:
    pairs = mdp.rewards.size
    if isinstance(trace, bool):
        # Lemma 8 of Asadi (2022) with one class per pair, which holds for any doubling rule.
        most = math.ceil(pairs * math.log2(8 * max(horizon / pairs, 1)))
        length = min(horizon, most) * trace
    else:
        length = checks.whole_number("trace", trace, 0, limits.HORIZON)
    checks.within_limit(
        "the size of the trace in bytes",
        4 * length * (pairs + mdp.n_states + 5),
        limits.RESULT_BYTES,
        "; pass trace=n to keep only the first n episodes",
    )
    return length


def check_learner(mdp: MDP, learner: Any) -> None:
    """Refuse a learner that does not suit the MDP's size, before any long computation."""
    if not isinstance(learner, Learner):
        hint = "; call it first, as in ucrl2_l(delta=0.05)" if callable(learner) else ""
        raise checks.InputError(f"learner must be a Learner, not {type(learner).__name__}{hint}")
    if isinstance(learner, Planner):
        learner.check_size(mdp.n_states, mdp.n_actions)


def checked_truth(mdp: MDP, learner: Learner, request: Request) -> Truth:
    truth = find_truth(mdp, with_classes=request.misclustering or "classes" in learner.told())
    raise_for(truth.status)
    return truth
