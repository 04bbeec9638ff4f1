"""One run, or many."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import checks, limits, random
from jaxstruct._core.batch import (
    Lane,
    Work,
    check_results,
    runs_together,
    seeded,
    size_in_bytes,
)
from jaxstruct._core.checkpoints import Checkpoints
from jaxstruct._core.lanes import lanewise, not_differentiable
from jaxstruct._core.status import raise_for
from jaxstruct._engine import blocks
from jaxstruct._engine.relabelled import relabelled
from jaxstruct._engine.request import check_learner, checked_truth, make_request
from jaxstruct._engine.results import Run
from jaxstruct._engine.run import Request
from jaxstruct._engine.schedules import run_alone, run_together
from jaxstruct._engine.truth import Truth
from jaxstruct._learners.planner import Planner
from jaxstruct._learners.protocol import Learner
from jaxstruct._mdp.model import MDP, one_mdp

_Job = tuple[Array, Truth, Learner, Request]


def simulate(
    key: Array,
    mdp: MDP,
    learner: Learner,
    horizon: float,
    *,
    checkpoints: Checkpoints = 100,
    coverage: bool = False,
    misclustering: bool = False,
    trace: bool | int = False,
    certificates: bool = False,
) -> Run:
    """Run `learner` in `mdp` for `horizon` steps.

    `jax.jit` and `jax.vmap` work over the key, the MDP and the learner. A key gives the same run
    alone, in any batch and with any checkpoints. Bad input raises `ValueError`; where it is
    traced, the regret is NaN and `status` gives the reason.

    Args:
        checkpoints: A number of evenly spaced times to record, or the times themselves, which are
            sorted and completed with the horizon.
        coverage: Record whether the true MDP ever left the learner's confidence set.
        misclustering: Record the mis-clustering ratio and bias of the learner's partition.
        trace: Record each episode's policy, partition and optimistic gain. True makes room for all
            that a doubling rule can produce; a number keeps that many of the first.
        certificates: Add to the trace, which this turns on, what each episode's confidence set
            proves about its policy: see `measures.certificates`.

    >>> import jaxstruct as js
    >>> run = simulate(jax.random.key(0), js.envs.river_swim(6), js.ucrl2_l(), 1000, checkpoints=4)
    >>> run.times.tolist()
    [250, 500, 750, 1000]
    """
    key, mdp = random.as_key(key), one_mdp(mdp)
    request = make_request(mdp, horizon, checkpoints, coverage, misclustering, trace, certificates)
    check_learner(mdp, learner)
    run = _run(key, checked_truth(mdp, learner, request), learner, request)
    raise_for(run.status)
    return run


def simulate_many(
    key: Array,
    mdp: MDP,
    learner: Learner,
    horizon: float,
    *,
    runs: int,
    relabel: bool = False,
    schedule: str = "auto",
    progress: Callable[[int], object] | None = None,
    checkpoints: Checkpoints = 100,
    coverage: bool = False,
    misclustering: bool = False,
    trace: bool | int = False,
    certificates: bool = False,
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
    key, mdp = random.as_key(key), one_mdp(mdp)
    runs = checks.whole_number("runs", runs, 1, limits.RUNS)
    request = make_request(mdp, horizon, checkpoints, coverage, misclustering, trace, certificates)
    check_runs(mdp, learner, request, runs)
    job = (key, checked_truth(mdp, learner, request), learner, request)
    return work_for(job, relabel, schedule).run(runs, progress)


def check_runs(mdp: MDP, learner: Learner, request: Request, runs: int) -> None:
    check_learner(mdp, learner)
    check_results(runs * (size_in_bytes(mdp) + 3 * size_in_bytes(request.times)))


def work_for(job: _Job, relabel: bool, schedule: str) -> Work:
    together = runs_together(schedule)
    return Work(_lane(job, relabel, together), job, working_bytes(*job[1:3]), together)


def _lane(job: _Job, relabel: bool, together: bool) -> Lane:
    run = one_run(together)
    if not relabel:
        return seeded(run)
    _, truth, learner, _ = job
    if any(jnp.shape(leaf)[:1] == (truth.mdp.n_states,) for leaf in jax.tree.leaves(learner)):
        raise checks.InputError(
            "relabel=True would scramble the learner's own tables, such as its classes, "
            "which follow the original numbering"
        )
    return seeded(relabelled(run))


def one_run(together: bool) -> Callable[..., Run]:
    return _run_together if together else _run


def working_bytes(truth: Truth, learner: Learner) -> int:
    own = learner.table_entries(*truth.gaps.shape) if isinstance(learner, Planner) else 0
    return 16 * (size_in_bytes(truth.mdp) + own) + blocks.WORKING_BYTES


_REFUSAL = (
    "simulate cannot be differentiated: one run is a step function of its parameters, so autodiff "
    "would return a wrong zero; use jaxstruct.expected_regret, or jaxstruct.expected"
)
_run = lanewise(run_alone, _REFUSAL, run_together)
_run_together = not_differentiable(run_together, _REFUSAL)
