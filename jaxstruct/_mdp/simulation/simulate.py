"""`init` and `advance`, and `simulate` and `simulate_many`, which are made of those two."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, floats, limits, random
from jaxstruct._core.devices import on_host_unless_chosen
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.engine import run as engine
from jaxstruct._mdp.engine.logged import Logged
from jaxstruct._mdp.engine.results import Run, Trace
from jaxstruct._mdp.engine.state import Observer, Progress, State
from jaxstruct._mdp.engine.truth import DrawnMDPs, GroundTruth
from jaxstruct._mdp.protocol import Learner, StepLearner
from jaxstruct._mdp.simulation import jobs, resuming
from jaxstruct._mdp.simulation.jobs import Request
from jaxstruct._mdp.simulation.observers import Coverage, Rows, users_trace
from jaxstruct._runtime import Job, Simulator, Status
from jaxstruct._runtime.batch import size_in_bytes
from jaxstruct._runtime.lanes import lanewise
from jaxstruct._runtime.measures import unless_failed
from jaxstruct._runtime.simulator import FEW_STEPWISE_RUNS
from jaxstruct._runtime.status import raise_for

_REFUSAL = (
    "simulate cannot be differentiated: one run is a step function of its parameters, so "
    "autodiff would return a wrong zero; use jaxstruct.expected_regret, or jaxstruct.expected"
)


def init(
    key: Array,
    mdp: jobs.Source,
    learner: Learner,
    *,
    relabel: bool = False,
    counts: Counts | None = None,
) -> State:
    """Return the `State` of a run before its first step.

    Args:
        key: The run's random key.
        mdp: An `MDP`, or a function from a key to one.
        learner: A `Learner` or a `StepLearner`.
        relabel: Give the run its own numbering of states and actions, as in `simulate`.
        counts: Samples that the learner has before its first step, as in `simulate`.

    Examples:
        >>> import jax, jaxstruct as js
        >>> state = init(jax.random.key(0), js.envs.river_swim(6), js.ucrl2_l())
        >>> int(advance(state, 1000).counts.visits.sum())
        1000
    """
    key, form = random.as_key(key), jobs.form_of(mdp)
    jobs.check_learner(form, learner, relabel)
    logged = jobs.checked_logged(counts, form, learner)
    _check_tables(logged, None)
    truth = jobs.truth_for(mdp, learner)
    with on_host_unless_chosen(key, truth, learner, logged):
        state = _init(bool(relabel))(key, truth, learner, jobs.observers_of(form), logged)
    raise_for(state.status)
    return state


def advance(state: State, until: ArrayLike) -> State:
    """Return the state of a run once it has taken `until` steps in all.

    Any sequence of calls gives exactly the run of `simulate`. It works under `jit`, `vmap` and
    `scan`.

    Args:
        state: A `State`, or a batch of them. One that is already that far stays as it is.
        until: A number of steps, counted from the start of the run. It is traced.
    """
    checks.expect_type("state", state, State, "a State, as from init")
    if not checks.is_traced(until):
        until = checks.whole_number("until", until, 0, limits.HORIZON)
    checks.expect_shape("until", jnp.asarray(until), (), "[]")
    until = jnp.minimum(until, limits.HORIZON).astype(jnp.int32)
    step = functools.reduce(lambda f, _: jax.vmap(f, (0, None)), state.time.shape, _advance)
    with contextlib.nullcontext() if state.time.ndim else on_host_unless_chosen(state, until):
        progress = step(State(setting=state.setting, progress=state.progress), until)
    raise_for(progress.status)
    return dataclasses.replace(state, progress=progress)


@functools.cache
def _init(relabel: bool) -> Callable[..., State]:
    def start(
        key: Array,
        truth: GroundTruth | DrawnMDPs,
        learner: Learner,
        observers: dict[str, Observer],
        logged: Logged | None,
    ) -> State:
        return engine.start(key, truth, learner, relabel, observers, engine.decider(), logged)

    return lanewise(start, _REFUSAL)


@functools.partial(lanewise, refusal=_REFUSAL)
def _advance(state: State, until: Array) -> Progress:
    return engine.advance(state, until, engine.decider()).progress


def _run(key: Array, truth: GroundTruth | DrawnMDPs, learner: Learner, request: Request) -> Run:
    decide, observers = engine.decider(), request.observers | {"curves": request.curves}
    state = engine.start(key, truth, learner, request.relabel, observers, decide, request.logged)
    if request.start is not None:
        state = resuming.resumed(state, request.start, request.times)
    until = request.times[-1] if request.until is None else jnp.asarray(request.until)
    return _results(engine.advance(state, until, decide, is_fresh=request.start is None), request)


def _results(state: State, request: Request) -> Run:
    notes, is_ok = state.progress.notes, state.status == Status.OK
    rows, trace, lost, solved = map(notes.get, ("curves", "trace", "coverage", "solving"))
    assert isinstance(rows, Rows)
    if isinstance(coverage := request.observers.get("coverage"), Coverage) and coverage.needs_set:
        lost = jnp.asarray(lost) > 0
    if isinstance(solved, Array):
        solved = jnp.where(solved < 0, floats(-solved), floats(request.times[-1]) + 1)
        solved = jnp.where(is_ok, solved, jnp.nan)
    curves = jnp.where(is_ok, rows.curves.T, jnp.nan)
    return Run(
        times=request.times,
        counts=state.counts,
        policy=state.policy,
        classes=state.classes,
        episodes=state.episodes,
        cap_hits=state.cap_hits,
        status=state.status,
        recorded=unless_failed(rows.recorded, state.status),
        left_confidence_set=lost if isinstance(lost, Array) else None,
        time_to_solve=solved if isinstance(solved, Array) else None,
        trace=users_trace(trace, state.setting) if isinstance(trace, Trace) else None,
        state=None if request.until is None else state,
        **dict(zip(request.curves.built_in(state), curves, strict=True)),
    )


def _check_tables(logged: Logged | None, runs: int | None) -> None:
    if logged and (tables := logged.counts.reward_sums.shape[:-2]) not in ((), (runs,)):
        raise checks.InputError(
            f"counts holds the tables of {tables[0]:,} runs; pass one, or use simulate_many with "
            "as many runs"
        )


def _check_runs(job: Job, runs: int | None) -> None:
    _check_tables(job.request.logged, runs)
    if (start := job.request.start) and start.stored.time.shape != (
        () if runs is None else (runs,)
    ):
        raise checks.InputError(
            f"resume holds {start.stored.time.size:,} runs; go on with the same function and number"
        )


def _finish(job: Job, run: Run) -> Run:
    """Give a state what `resume=` must know of it even under `jit`."""
    if run.state is None:
        return run
    state = dataclasses.replace(
        run.state,
        checkpoints=tuple(np.asarray(job.request.times).tolist()),
        made_by=resuming.made_by(run.state.setting),
    )
    return dataclasses.replace(run, state=state)


def constants(job: Job) -> dict[str, float]:
    truth = job.environment
    gain = np.nan if isinstance(truth, DrawnMDPs) else truth.exact_gain()
    return {"gain": gain, "n_states": truth.mdp.n_states, "n_actions": truth.mdp.n_actions}


def _is_narrow(job: Job, runs: int) -> bool:
    is_stepwise = isinstance(job.algorithm, StepLearner) or job.environment.mdp.episode_length
    return runs < FEW_STEPWISE_RUNS if is_stepwise else runs == 1


SIMULATOR = Simulator(
    _run,
    is_narrow=_is_narrow,
    result_bytes=lambda job: (
        2 * size_in_bytes(job.environment.mdp.successors) + 3 * size_in_bytes(job.request.times)
    ),
    refusal=_REFUSAL,
)
simulate, simulate_many = SIMULATOR.entry_points(jobs.make_job, _finish, _check_runs, constants)
