"""Checks the arguments of a simulation, and turns them into a job."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core import checks, limits, random
from jaxstruct._mdp.engine.recording import DEFAULT_EPSILON, Request
from jaxstruct._mdp.engine.truth import DrawnMDPs, GroundTruth, find_truth, with_discount
from jaxstruct._mdp.model import MDP, checked_mdp
from jaxstruct._mdp.protocol import Learner, StepLearner
from jaxstruct._mdp.solvers.discounted import exact_discount
from jaxstruct._mdp.structure.profiles import exact_classes
from jaxstruct._runtime import Checkpoints, Job, checkpoint_times

EPSILON = checks.non_negative("epsilon")


def make_job(
    key: Array,
    mdp: Any,
    learner: Learner,
    horizon: float,
    checkpoints: Checkpoints,
    trace: bool | int = False,
    *,
    discount: Any = None,
    epsilon: Any = DEFAULT_EPSILON,
    once: Callable[..., Any] = operator.call,
    **record: Any,
) -> Job:
    """`record` holds the true-or-false fields of the `Request`. `once` may cache a solution."""
    key, times = random.as_key(key), checkpoint_times(checkpoints, horizon)
    form = form_of(mdp)
    record = {name: bool(wanted) for name, wanted in record.items()}
    length = _trace_length(trace or record.get("certificates", False), form, learner, int(horizon))
    request = Request(times=times, epsilon=EPSILON.scalar(epsilon), trace_length=length, **record)
    check_learner(form, learner, request.relabel)
    if isinstance(learner, StepLearner) and (
        length or (request.coverage and not request.coverage_as_float)
    ):
        raise checks.InputError(
            "trace, certificates and coverage are for learners that plan, not a StepLearner"
        )
    if discount is None and form.episode_length is None and not checks.is_traced(learner._discount):
        discount = _as_typed(learner._discount)
    with_classes = request.misclustering or "classes" in learner.told()
    if (
        discount is not None
        and not checks.is_traced(discount)
        and np.all(np.asarray(discount) == 1)
    ):
        discount = None
    if callable(mdp):
        parts = None if discount is None else exact_discount(discount)
        return Job(
            key, DrawnMDPs(draw=mdp, discount=parts, with_classes=with_classes), learner, request
        )
    truth = once(_find_truth, mdp)
    if discount is not None:
        truth = once(_with_discount, truth, discount)
    if with_classes:
        truth = dataclasses.replace(truth, classes=once(exact_classes, mdp))
    return Job(key, truth, learner, request)


def form_of(mdp: Any) -> MDP:
    """Check an MDP, or a function from a key to one. Return an MDP of its shapes."""
    return DrawnMDPs(draw=mdp, discount=None).mdp if callable(mdp) else checked_mdp(mdp)


def _find_truth(mdp: MDP) -> GroundTruth:
    with checks.at_once_if_known(mdp):  # or each call under `jit` might solve on the host again
        return find_truth(checked_mdp(mdp), with_classes=False)


def _with_discount(truth: GroundTruth, discount: Any) -> GroundTruth:
    with checks.at_once_if_known(truth.mdp, discount):
        return with_discount(truth, exact_discount(discount))


def _as_typed(value: Any) -> float:
    """Return the shortest decimal that rounds to a float, such as 0.99 for float32's 0.99000001."""
    return float(str(np.asarray(value)[()]))


def _trace_length(trace: bool | int, mdp: MDP, learner: Any, horizon: int) -> int:
    pairs = mdp.rewards.size
    if trace is True:
        # Lemma 8 of Asadi (2022) with one class per pair bounds the episodes of any doubling rule.
        doublings = math.log2(8 * max(horizon / pairs, 1))
        length = min(horizon, math.ceil(pairs * doublings * _episodes_per_doubling(learner)))
    else:
        length = checks.whole_number("trace", trace or 0, 0, limits.HORIZON)
    size, advice = (
        4 * length * (pairs + mdp.n_states * (mdp.episode_length or 1) + 5),
        "; trace=n keeps the first n episodes",
    )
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
    learner._check_episodes(mdp.episode_length)
    if relabel and any(jnp.shape(x)[:1] == (mdp.n_states,) for x in jax.tree.leaves(learner)):
        raise checks.InputError(
            "relabel=True would scramble the learner's own tables, such as its classes, "
            "which follow the original numbering"
        )
