"""`simulate` and `simulate_many`, which run a learner in an MDP."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core.schedule import is_parallel
from jaxstruct._mdp.engine import legs
from jaxstruct._mdp.engine.jobs import make_job
from jaxstruct._mdp.engine.recording import DEFAULT_EPSILON
from jaxstruct._mdp.engine.results import Run
from jaxstruct._mdp.engine.schedules import run_parallel, run_sequential
from jaxstruct._mdp.engine.transformed import run_transformed
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.protocol import Learner
from jaxstruct._runtime import CHECKPOINTS, Checkpoints, Job, Simulator
from jaxstruct._runtime.batch import size_in_bytes


def simulate(
    key: Array,
    mdp: MDP | Callable[[Array], MDP],
    learner: Learner,
    horizon: float,
    *,
    checkpoints: Checkpoints = CHECKPOINTS,
    coverage: bool = False,
    misclustering: bool = False,
    trace: bool | int = False,
    certificates: bool = False,
    discount: ArrayLike | None = None,
    epsilon: ArrayLike = DEFAULT_EPSILON,
    resumable: bool = False,
    resume: Any = None,
) -> Run:
    """Run `learner` in `mdp` for `horizon` steps.

    `jax.jit` and `jax.vmap` work over the key, the MDP and the learner. A key gives the same run
    alone, in any batch and with any checkpoints. Bad input raises `ValueError`; where it is
    traced, the regret is NaN and `status` gives the reason.

    Args:
        mdp: An MDP, or a function that JAX can trace from a key to one. Each run then has its own,
            from `fold_in(key, 5)` of the run's key.
        checkpoints: A number of evenly spaced times to record, or the times themselves, which are
            sorted and completed with the horizon.
        coverage: Record whether the true MDP ever left the learner's confidence set.
        misclustering: Record the mis-clustering ratio and bias of the learner's partition.
        trace: Record each episode's policy, partition and optimistic gain. True makes room for all
            that a doubling rule can produce; a number keeps that many of the first.
        certificates: Add to the trace, which this turns on, what each episode's confidence set
            proves about its policy: see `measures.certificates`.
        discount: Below 1, record `discounted_gaps` and `large_gaps` at this discount. By default it
            is that of a built-in learner, unless that is traced.
        epsilon: The gap, in the MDP's units, above which `large_gaps` counts a step.
        resumable: Return the run's `state` too.
        resume: Such a run, or its state, to go on with up to `horizon` steps in all. The key, the
            MDP and the options must be the same. The result is exactly that of one long run, has
            the earlier checkpoints before the new ones, and can be resumed in turn.

    >>> import jax, jaxstruct as js
    >>> run = simulate(jax.random.key(0), js.envs.river_swim(6), js.ucrl2_l(), 1000, checkpoints=4)
    >>> run.times.tolist()
    [250, 500, 750, 1000]
    """
    record: dict = {
        "coverage": coverage,
        "misclustering": misclustering,
        "certificates": certificates,
    }
    record |= {"discount": discount, "epsilon": epsilon}
    job = make_job(key, mdp, learner, horizon, checkpoints, trace, **record)
    job = _as_leg(job, resumable, resume, None)
    return _dated(job, SIMULATOR.run_one(job))


def simulate_many(
    key: Array,
    mdp: MDP | Callable[[Array], MDP],
    learner: Learner,
    horizon: float,
    *,
    runs: int,
    relabel: bool = False,
    schedule: str = "auto",
    progress: Callable[[int], object] | None = None,
    checkpoints: Checkpoints = CHECKPOINTS,
    coverage: bool = False,
    misclustering: bool = False,
    trace: bool | int = False,
    certificates: bool = False,
    discount: ArrayLike | None = None,
    epsilon: ArrayLike = DEFAULT_EPSILON,
    resumable: bool = False,
    resume: Any = None,
) -> Run:
    """Make `runs` independent runs, on every usable CPU core or vectorised on an accelerator.

    Run i is `simulate(jax.random.fold_in(key, i), ...)`, and every field of the result has a
    leading axis of runs, as from `jax.vmap`. Under `jit` or `vmap` it is such a `vmap`, which
    uses one core and reports no progress. The other arguments are those of `simulate`.

    Args:
        relabel: Give each run its own random numbering of states and actions, so that a learner
            cannot gain from a lucky one. Results come back in the original numbering.
        schedule: "sequential" makes runs one after another on each core, and "parallel" advances
            them all at once; "auto" is sequential on a CPU only. The counts are the same.
        progress: Called with the number of runs just finished, like a `tqdm` bar's `update`.
    """
    record: dict = {
        "coverage": coverage,
        "misclustering": misclustering,
        "certificates": certificates,
    }
    record |= {"discount": discount, "epsilon": epsilon}
    job = make_job(key, mdp, learner, horizon, checkpoints, trace, relabel=relabel, **record)
    job = _as_leg(job, resumable, resume, runs)
    return _dated(job, SIMULATOR.run_many(job, runs, schedule, progress))


def _as_leg(job: Job, resumable: bool, resume: Any, runs: int | None) -> Job:
    times = job.request.times
    if resume is not None:
        leg, times = legs.from_user(resume, times, runs)
    elif resumable:
        leg = legs.Leg(until=jnp.asarray(np.asarray(times)[-1]))
    else:
        return job
    with jax.ensure_compile_time_eval():
        return job._replace(
            request=dataclasses.replace(job.request, times=jnp.asarray(times), leg=leg)
        )


def _dated(job: Job, run: Run) -> Run:
    """Give a state its checkpoints, which stay known under `jit`."""
    if run.state is None:
        return run
    times = tuple(np.asarray(job.request.times).tolist())
    return dataclasses.replace(run, state=dataclasses.replace(run.state, times=times))


SIMULATOR = Simulator(
    lambda *job: run_transformed(run_parallel if is_parallel() else run_sequential, *job),
    result_bytes=lambda job: (
        size_in_bytes(job.environment.mdp.successors) * 2 + 3 * size_in_bytes(job.request)
    ),
    refusal="simulate cannot be differentiated: one run is a step function of its parameters, so "
    "autodiff would return a wrong zero; use jaxstruct.expected_regret, or jaxstruct.expected",
)
