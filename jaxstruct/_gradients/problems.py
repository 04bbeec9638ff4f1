"""One number from one run, for either family, and batches of them on shared seeds."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._colme import simulate as colme
from jaxstruct._colme.populations import Population
from jaxstruct._core import checks, limits, random
from jaxstruct._core.batch import Lane, Work, runs_together
from jaxstruct._core.pytree import PyTree, static
from jaxstruct._engine import simulate as mdps
from jaxstruct._engine.request import check_learner, checked_truth, make_request
from jaxstruct._gradients.parameters import Parameter, with_values
from jaxstruct._mdp.model import one_mdp

WIDTH = 0.5
Reader = Callable[[Any], Array]
MDP_MEASURES: dict[str, Reader] = {
    "regret": lambda run: run.regret[-1],
    "pseudo_regret": lambda run: run.pseudo_regret[-1],
    "misclustering_ratio": lambda run: run.misclustering_ratio[-1],
    "misclustering_bias": lambda run: run.misclustering_bias[-1],
}
COLME_MEASURES: dict[str, Reader] = {
    "conv": lambda run: run.overall.conv[0],
    "error": lambda run: run.overall.error[-1],
    "mean_error": lambda run: run.overall.error.mean(),
}
_TAIL = checks.Domain("tail", "above 0 and at most 1", lambda x: (x > 0) & (x <= 1))
_WIDTH = checks.positive("width")


class Problem(PyTree):
    """Everything but the learner's or algorithm's parameters."""

    key: Array
    setting: Any  # the truth about an MDP, or a population
    request: Any
    tail: Array
    width: Array
    runs: int = static(0)
    measure: str = static("")
    together: bool = static(False)

    def family(self) -> Any:
        return colme if isinstance(self.setting, Population) else mdps


def make_problem(
    key: Array,
    env: Any,
    subject: Any,
    horizon: float,
    *,
    runs: int,
    measure: str | None = None,
    epsilon: Any = 0.01,
    tail: Any = 1.0,
    width: Any = WIDTH,
    schedule: str = "auto",
) -> tuple[Problem, Any]:
    """Check the arguments. The subject comes back too, completed for this environment."""
    is_colme = isinstance(env, Population)
    known = COLME_MEASURES if is_colme else MDP_MEASURES
    measure = next(iter(known)) if measure is None else measure
    if measure not in known:
        raise checks.InputError(f"measure must be one of {', '.join(known)}, not {measure!r}")
    common = {
        "key": random.as_key(key),
        "tail": _TAIL.scalar(tail),
        "width": _WIDTH.scalar(width),
        "runs": checks.whole_number("runs", runs, 1, limits.RUNS),
        "measure": measure,
        "together": runs_together(schedule),
    }
    return (
        _colme_problem(env, subject, horizon, epsilon, common)
        if is_colme
        else _mdp_problem(env, subject, horizon, common)
    )


def _colme_problem(
    env: Any, algorithm: Any, horizon: float, epsilon: Any, common: dict
) -> tuple[Problem, Any]:
    if env.levels is None:
        raise checks.InputError("errors need the agents' true means: pass them to from_samples")
    epsilon, checkpoints = (
        checks.non_negative("epsilon").scalar(epsilon),
        100 if common["measure"] == "mean_error" else 1,
    )
    _, env, algorithm, request = colme.make_job(
        common["key"], env, algorithm, horizon, epsilon, checkpoints
    )
    return Problem(setting=env, request=request, **common), algorithm


def _mdp_problem(env: Any, learner: Any, horizon: float, common: dict) -> tuple[Problem, Any]:
    mdp = one_mdp(env)
    request = make_request(mdp, horizon, 1, False, common["measure"].startswith("mis"), False)
    check_learner(mdp, learner)
    return Problem(setting=checked_truth(mdp, learner, request), request=request, **common), learner


class _Outcome(NamedTuple):
    value: Array
    status: Array


@functools.cache
def _lane(varied: tuple[Parameter, ...]) -> Lane:
    @jax.jit
    def lane(index: Array, job: tuple[Problem, Any, list[Array]]) -> _Outcome:
        problem, subject, table = job
        variant, seed = jnp.divmod(index, problem.runs)
        subject = with_values(subject, varied, [column[variant] for column in table])
        run = problem.family().one_run(problem.together)(
            random.child(problem.key, seed), problem.setting, subject, problem.request
        )
        return _Outcome((MDP_MEASURES | COLME_MEASURES)[problem.measure](run), run.status)

    return lane


def scores(problem: Problem, subject: Any, varied: list[Parameter], table: list[Array]) -> Array:
    """[variant, run] scores, in one batch, whose mean over runs is each variant's objective.

    `table` holds each varied parameter's value in each variant. All variants share their seeds.
    For a tail average a score is q + max(x − q, 0) / tail, with q the quantile where the tail
    begins (Rockafellar and Uryasev, 2000), so their spread gives its standard error too.
    """
    job, lane = (problem, subject, table), _lane(tuple(varied))
    size = problem.runs * (len(table[0]) if table else 1)
    checks.within_limit("runs × (2 × parameters + 1)", size, 10 * limits.RUNS)
    working_bytes = problem.family().working_bytes(problem.setting, subject)
    outcome = Work(lane, job, working_bytes, problem.together).run(size)
    return _tail_scores(outcome.value.reshape(-1, problem.runs), problem.tail)


@jax.jit
def _tail_scores(values: Array, tail: Array) -> Array:
    runs = values.shape[1]
    edge = jnp.sort(values)[
        :, jnp.clip(jnp.floor(runs * (1 - tail)).astype(int), 0, runs - 1), None
    ]
    return jnp.where(tail == 1, values, edge + jnp.maximum(values - edge, 0) / _TAIL.or_nan(tail))


def mean_and_error(scores: Array) -> tuple[Array, Array]:
    """Over the last axis. One run has no standard error, and gives NaN."""
    mean = scores.mean(-1)
    mean += (scores - mean[..., None]).mean(-1)  # recovers what a long float32 sum rounds away
    return mean, scores.std(-1, ddof=1) / scores.shape[-1] ** 0.5
