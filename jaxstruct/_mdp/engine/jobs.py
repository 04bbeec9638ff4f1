"""Checks the arguments of a simulation, and turns them into a job."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import checks, limits, random
from jaxstruct._mdp.engine.run import Request
from jaxstruct._mdp.engine.truth import find_truth
from jaxstruct._mdp.model import MDP, checked_mdp
from jaxstruct._mdp.protocol import Learner
from jaxstruct._runtime import Checkpoints, Job, checkpoint_times


def make_job(
    key: Array,
    mdp: MDP,
    learner: Learner,
    horizon: float,
    checkpoints: Checkpoints,
    trace: bool | int = False,
    **record: bool,
) -> Job:
    """`record` holds the true-or-false fields of the `Request`."""
    key, mdp, times = random.as_key(key), checked_mdp(mdp), checkpoint_times(checkpoints, horizon)
    record = {name: bool(wanted) for name, wanted in record.items()}
    length = _trace_length(trace or record.get("certificates", False), mdp, learner, int(horizon))
    request = Request(times=times, trace_length=length, **record)
    check_learner(mdp, learner, request.relabel)
    return Job(key, find_truth(mdp, needs_classes(learner, request)), learner, request)


def needs_classes(learner: Learner, request: Request) -> bool:
    return request.misclustering or "classes" in learner.told()


def _trace_length(trace: bool | int, mdp: MDP, learner: Any, horizon: int) -> int:
    pairs = mdp.rewards.size
    if trace is True:
        # Lemma 8 of Asadi (2022) with one class per pair bounds the episodes of any doubling rule.
        doublings = math.log2(8 * max(horizon / pairs, 1))
        length = min(horizon, math.ceil(pairs * doublings * _episodes_per_doubling(learner)))
    else:
        length = checks.whole_number("trace", trace or 0, 0, limits.HORIZON)
    size, advice = 4 * length * (pairs + mdp.n_states + 5), "; trace=n keeps the first n episodes"
    checks.within_limit("the size of the trace in bytes", size, limits.RESULT_BYTES, advice)
    return length


def _episodes_per_doubling(learner: Any) -> float:
    """A budget is rounded down, which at worst halves a `growth` below 1."""
    growth = learner._growth if isinstance(learner, Learner) else 1
    return (
        1
        if checks.is_traced(growth) or not 0 < growth < 1
        else 1 / math.log2(1 + float(growth) / 2)
    )


def check_learner(mdp: MDP, learner: Any, relabel: bool) -> None:
    """Refuse a learner that does not suit the MDP, before any long computation."""
    if not isinstance(learner, Learner):
        hint = "; call it first, as in ucrl2_l(delta=0.05)" if callable(learner) else ""
        raise checks.InputError(f"learner must be a Learner, not {type(learner).__name__}{hint}")
    learner._check_size(mdp.n_states, mdp.n_actions)
    if relabel and any(jnp.shape(x)[:1] == (mdp.n_states,) for x in jax.tree.leaves(learner)):
        raise checks.InputError(
            "relabel=True would scramble the learner's own tables, such as its classes, "
            "which follow the original numbering"
        )
