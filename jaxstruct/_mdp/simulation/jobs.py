"""Checks the arguments of a simulation, and turns them into a job."""

import dataclasses
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, limits, random, static
from jaxstruct._mdp.counts import Counts, has_range
from jaxstruct._mdp.engine.logged import Logged, Steps
from jaxstruct._mdp.engine.results import Run, Snapshot
from jaxstruct._mdp.engine.state import Observer, State
from jaxstruct._mdp.engine.truth import (
    DrawnMDPs,
    GroundTruth,
    check_briefing,
    find_truth,
    needs_classes,
    with_discount,
    with_true_classes,
)
from jaxstruct._mdp.learners.planner import Planner
from jaxstruct._mdp.learners.q_learning import OptimisticQ, QLearning
from jaxstruct._mdp.model import MDP, checked_mdp
from jaxstruct._mdp.protocol import Learner, StepLearner
from jaxstruct._mdp.simulation.observers import Coverage, Curves, Misclustering, Solving, Tracing
from jaxstruct._mdp.simulation.resuming import Start, checked_start
from jaxstruct._mdp.solvers.discounted import exact_discount
from jaxstruct._runtime import CHECKPOINTS, Checkpoints, Job, checkpoint_times
from jaxstruct._runtime.family import Once
from jaxstruct._runtime.measures import Record, checked_measures

DEFAULT_EPSILON = 0.1
EPSILON = checks.non_negative("epsilon")
Source = MDP | Callable[[Array], MDP]


class Request(PyTree):
    """The options of a run. The times are traced, so a new horizon needs no new compilation."""

    curves: Curves
    observers: dict[str, Observer]  # the others
    relabel: bool = static(False)
    until: Array | np.int32 | None = None  # if so, the run stops then, and returns its state
    start: Start | None = None
    logged: Logged | None = None

    @property
    def times(self) -> Array:
        return self.curves.times

    def of_run(self, number: Array) -> "Request":
        return dataclasses.replace(
            self,
            start=self.start and self.start.of_run(number),
            logged=self.logged and self.logged.of_run(number),
        )


def make_job(
    key: Array,
    mdp: Source,
    learner: Learner,
    horizon: float,
    *,
    checkpoints: Checkpoints = CHECKPOINTS,
    record: Record[State] | None = None,
    coverage: bool = False,
    misclustering: bool = False,
    trace: bool | int = False,
    certificates: bool = False,
    discount: ArrayLike | None = None,
    epsilon: ArrayLike = DEFAULT_EPSILON,
    relabel: bool = False,
    counts: Counts | None = None,
    resumable: bool = False,
    resume: Run | State | Snapshot | None = None,
) -> Job:
    """Run `learner` in `mdp` for `horizon` steps, and return a `Run`.

    `jax.jit` and `jax.vmap` work over the key, the MDP and the learner. A key gives the same run
    alone, in any batch and with any checkpoints. Bad input raises `ValueError`; where it is
    traced, the regret is NaN and `status` gives the reason. Regret is refused for an MDP whose
    optimal gain differs between states reachable from the start, since one step could then lose
    reward for ever.

    Counts are integers and regret is derived from them, so float32 stays accurate past 2²⁴ steps.
    Without a trace, memory does not grow with the horizon.

    An MDP of the same sizes compiles again only if it gains unavailable actions or rewards far from
    0, or if other rows are wide: a few rows with many successors are counted apart from the rest.

    Every draw is Threefry-2x32 of a key and a position:

    | Key | Used for |
    |---|---|
    | `fold_in(key, 0)` | The steps |
    | `fold_in(fold_in(key, 1), e)` | The plan of episode e |
    | `fold_in(key, 2)` | Ties in told profiles |
    | `fold_in(key, 3)`, `4`, `5` | The learner's `init`; relabelling; a fresh MDP |
    | `fold_in(key, 7)`, `8` | In a team, the rounding of counts; the draw of whom to trust |
    | `fold_in(key, 16 + a)` | The key of a team's agent a, but for agent 0, which has the run's |

    Step t, counted from 0, takes the two words at position (t, 0): one for the next state, one for
    the reward. (t, 1) is for a random action or a step learner's key, and (t, 2) for a restart.

    Args:
        mdp: An MDP, or a function that JAX can trace from a key to one. Each run then has its own,
            from `fold_in(key, 5)` of the run's key.
        checkpoints: A number of evenly spaced times to record, or the times themselves, which are
            sorted and completed with the horizon.
        record: Functions from a `State` to an array, by name. `run.recorded` then has their values,
            with a row for each checkpoint. The parallel schedule evaluates them after every block
            of steps, so keep them cheap there.
        coverage: Record whether the true MDP ever left the learner's confidence set.
        misclustering: Record the mis-clustering ratio and bias of the learner's partition.
        trace: Record each episode's policy, partition and optimistic gain. A number keeps that many
            of the first. True makes S·A·log₂(8T / SA) rows, but at most T, which is enough for any
            doubling rule, and more for a `Planner` whose `growth` is below 1 and not traced; so
            each new horizon or growth compiles again. If episodes are dropped for lack of rows,
            `measures.certificates` warns, and the other measures refuse the run.
        certificates: Add to the trace, which this turns on, what each episode's confidence set
            proves about its policy: see `measures.certificates`.
        discount: Below 1, record `discounted_gaps` and `large_gaps` at this discount. By default it
            is that of a built-in learner, unless that is traced.
        epsilon: The gap, in the MDP's units, above which `large_gaps` counts a step.
        relabel: Give the run its own random numbering of states and actions, so that a learner
            cannot gain from a lucky one. Results come back in the original numbering.
        counts: Logged or earlier `Counts` for the learner to start from, with the MDP's sizes and
            `reward_range`. The results count only the run's own steps. `simulate_many` also takes
            a table for each run. They may name any successors, and samples of actions that the MDP
            does not allow are left out. A `StepLearner` takes one table that is not traced, and
            observes its steps in one shuffled order, each with its pair's mean reward.
        resumable: Return the run's `state` too.
        resume: Such a run, or a state, to go on with up to `horizon` steps in all. The key, the
            MDP, the learner, its code, `counts` and the other options must be the same. The result
            is exactly that of one long run, has the earlier checkpoints before the new ones, and
            can be resumed in turn.

    >>> import jax, jaxstruct as js
    >>> key, river = jax.random.key(0), js.envs.river_swim(6)
    >>> js.simulate(key, river, js.ucrl2_l(), 1000, checkpoints=4).times.tolist()
    [250, 500, 750, 1000]
    """
    form, times = form_of(mdp), checkpoint_times(checkpoints, horizon)
    observers: dict[str, Observer] = {"coverage": Coverage()} if coverage else {}
    if length := _trace_length(trace or bool(certificates), form, learner, int(horizon)):
        observers["trace"] = Tracing(length=length, certificates=bool(certificates))
    if isinstance(learner, StepLearner) and observers:
        raise checks.InputError(
            "trace, certificates and coverage are for learners that plan, not a StepLearner"
        )
    if misclustering:
        observers["misclustering"] = Misclustering()
    start = None
    if resume is not None:
        start, joined = checked_start(resume, times)
        times = checkpoint_times(joined, horizon)
    job = assemble(key, mdp, learner, times, observers, discount, epsilon, relabel, record)
    request = dataclasses.replace(
        job.request,
        until=np.int32(horizon) if resumable or start else None,
        start=start,
        logged=checked_logged(counts, form, learner, int(horizon)),
    )
    return job._replace(request=request)


def checked_logged(
    counts: Counts | None, form: MDP, learner: Learner, horizon: int = 0
) -> Logged | None:
    """Check `counts=`."""
    if counts is None:
        return None
    checks.expect_type("counts", counts, Counts, "Counts, as from Counts.from_arrays")
    runs = counts.reward_sums.shape[:-2][:1]
    checks.expect_shape("the counts", counts.reward_sums, runs + form.rewards.shape, "[S, A]")
    if isinstance(form.reward_range, jax.Array):  # a drawn MDP has none yet
        has_range(counts, form.reward_range)
    if not checks.is_traced(counts):
        most = np.asarray(counts.transitions).sum((-3, -2, -1), dtype=np.int64).max()
        checks.within_limit("the number of logged and new steps", most + horizon, limits.HORIZON)
    if not isinstance(learner, StepLearner):
        return Logged(counts=counts, steps=None)
    if runs or checks.is_traced(counts):
        raise checks.InputError("a StepLearner takes one table of counts, and not a traced one")
    return Logged(counts=counts, steps=Steps.shuffled(counts, seed=np.zeros(2, np.uint32)))


def assemble(
    key: Array,
    mdp: Source,
    learner: Learner,
    times: Array,
    observers: dict[str, Observer],
    discount: ArrayLike | None,
    epsilon: ArrayLike,
    relabel: bool,
    record: Record[State] | None = None,
    once: Once = operator.call,
) -> Job:
    """Check the learner, and solve the MDP. `once` may cache the solution."""
    key, form, epsilon = random.as_key(key), form_of(mdp), EPSILON.scalar(epsilon)
    check_learner(form, learner, relabel)
    measures = checked_measures(record)
    if discount is None:
        discount = _default_discount(learner) if form.episode_length is None else 1
    truth = truth_for(mdp, learner, discount, "misclustering" in observers, once)
    curves = Curves(
        times=times, discount=checks.floats(discount), epsilon=epsilon, measures=measures
    )
    observers = observers | observers_of(form)
    return Job(
        key, truth, learner, Request(curves=curves, observers=observers, relabel=bool(relabel))
    )


def observers_of(mdp: MDP) -> dict[str, Observer]:
    """Return the observers that every run in an MDP has."""
    length = mdp.attempt_length
    return {} if length is None else {"solving": Solving(attempt_length=length)}


def truth_for(
    mdp: Source,
    learner: Learner,
    discount: ArrayLike = 1,
    with_classes: bool = False,
    once: Once = operator.call,
) -> GroundTruth | DrawnMDPs:
    """Solve an MDP, as far as a run of this learner needs."""
    with_classes = with_classes or needs_classes(learner)
    is_discounted = checks.is_traced(discount) or np.any(np.asarray(discount) != 1)
    if callable(mdp):
        parts = exact_discount(discount) if is_discounted else None
        return DrawnMDPs(draw=mdp, discount=parts, with_classes=with_classes)
    truth = once(_find_truth, mdp)
    if is_discounted:
        truth = once(_with_discount, truth, discount)
    if with_classes:
        truth = once(with_true_classes, truth)
    return truth


def form_of(mdp: Source) -> MDP:
    """Check an MDP, or a function from a key to one. Return an MDP of its shapes."""
    return DrawnMDPs(draw=mdp, discount=None).mdp if callable(mdp) else checked_mdp(mdp)


def _find_truth(mdp: MDP) -> GroundTruth:
    with checks.at_once_if_known(mdp):  # or each call under `jit` might solve on the host again
        return find_truth(checked_mdp(mdp), with_classes=False)


def _with_discount(truth: GroundTruth, discount: ArrayLike) -> GroundTruth:
    with checks.at_once_if_known(truth.mdp, discount):
        return with_discount(truth, exact_discount(discount))


def _default_discount(learner: Learner) -> float:
    """Return the discount of a built-in learner as it was typed: 0.99 for float32's 0.99000001."""
    discount: ArrayLike = learner.discount if isinstance(learner, OptimisticQ | QLearning) else 1
    discount = learner.planning_discount if isinstance(learner, Planner) else discount
    return 1 if checks.is_traced(discount) else float(str(np.asarray(discount)[()]))


def _trace_length(trace: bool | int, mdp: MDP, learner: Learner, horizon: int) -> int:
    pairs = mdp.rewards.size
    if trace is True:
        # Lemma 8 of Asadi (2022) with one class per pair bounds the episodes of any doubling rule.
        doublings = math.log2(8 * max(horizon / pairs, 1))
        length = min(horizon, math.ceil(pairs * doublings * _episodes_per_doubling(learner)))
    else:
        length = checks.whole_number("trace", trace or 0, 0, limits.HORIZON)
    size = 4 * length * (pairs + mdp.n_states * (mdp.episode_length or 1) + 5)
    advice = "; trace=n keeps the first n episodes"
    checks.within_limit("the size of the trace in bytes", size, limits.RESULT_BYTES, advice)
    return length


def _episodes_per_doubling(learner: Learner) -> float:
    """A budget is rounded down, which at worst halves a `growth` below 1."""
    if not isinstance(learner, Planner) or checks.is_traced(learner.growth):
        return 1
    growth = float(np.asarray(learner.growth))
    return 1 / math.log2(1 + growth / 2) if 0 < growth < 1 else 1


def check_learner(mdp: MDP, learner: Learner, relabel: bool) -> None:
    """Refuse a learner that does not suit the MDP, before any long computation."""
    if not isinstance(learner, Learner):
        hint = "; call it first, as in ucrl2_l(delta=0.05)" if callable(learner) else ""
        raise checks.InputError(f"learner must be a Learner, not {type(learner).__name__}{hint}")
    check_briefing(mdp, learner)
    if relabel and any(jnp.shape(x)[:1] == (mdp.n_states,) for x in jax.tree.leaves(learner)):
        raise checks.InputError(
            "relabel=True would scramble the learner's own tables, such as its classes, "
            "which follow the original numbering"
        )
