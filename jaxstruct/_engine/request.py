"""Turn the arguments of a simulation into checked input for `run_once`."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstruct._core import checks, limits
from jaxstruct._engine.results import REASONS, Status
from jaxstruct._engine.run import Request
from jaxstruct._engine.truth import Truth, find_truth
from jaxstruct._learners.optimist import Optimist
from jaxstruct._learners.protocol import Learner
from jaxstruct._mdp.model import MDP

Checkpoints = int | Sequence[float] | np.ndarray


def make_request(
    mdp: MDP,
    horizon: float,
    checkpoints: Checkpoints,
    coverage: bool,
    misclustering: bool,
    trace: bool | int,
) -> Request:
    steps = checks.whole_number("horizon", horizon, 1, limits.HORIZON)
    return Request(
        times=jnp.asarray(_times(checkpoints, steps), jnp.int32),
        coverage=bool(coverage),
        misclustering=bool(misclustering),
        trace_length=_trace_length(trace, mdp, steps),
    )


def _times(checkpoints: Checkpoints, horizon: int) -> np.ndarray:
    if checks.is_traced(checkpoints):
        raise checks.InputError(
            "checkpoints must be static: pass a number, a list or a NumPy array"
        )
    times = checks.numbers("checkpoints", checkpoints)
    if times.ndim == 0:
        count = min(checks.whole_number("checkpoints", times, 1, limits.CHECKPOINTS), horizon)
        return np.arange(1, count + 1, dtype=np.int64) * horizon // count
    checks.within_limit("the number of checkpoints", times.size, limits.CHECKPOINTS)
    bad = ~((times >= 1) & (times <= horizon) & (times == np.floor(times)))
    if bad.any():
        raise checks.InputError(
            f"checkpoints must be whole numbers from 1 to the horizon, not {times[bad][0]}"
        )
    return np.union1d(times.astype(np.int64), [horizon])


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
        4 * length * (pairs + mdp.n_states + 2),
        limits.RESULT_BYTES,
        "; pass trace=n to keep only the first n episodes",
    )
    return length


def check_learner(mdp: MDP, learner: Any) -> None:
    """Refuse a learner that does not suit the MDP's size, before any long computation."""
    if not isinstance(learner, Learner):
        hint = "; call it first, as in ucrl2_l(delta=0.05)" if callable(learner) else ""
        raise checks.InputError(f"learner must be a Learner, not {type(learner).__name__}{hint}")
    if isinstance(learner, Optimist):
        learner.grouping.check_size(mdp.n_states, mdp.n_actions)


def checked_truth(mdp: MDP, learner: Learner, request: Request) -> Truth:
    truth = find_truth(mdp, with_classes=request.misclustering or "classes" in learner.told())
    raise_for(truth.status)
    return truth


def raise_for(status: Any) -> None:
    """Raise for the first bad status, unless it is traced."""
    if not checks.is_traced(status) and (codes := np.asarray(status)).any():
        raise checks.InputError(REASONS[Status(codes[codes != 0][0])])
