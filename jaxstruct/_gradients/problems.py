"""Evaluates a measure for several values of an algorithm's parameters, on the same seeds."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, limits, random, static
from jaxstruct._core.host import call_on_host
from jaxstruct._families import FAMILIES
from jaxstruct._gradients.parameters import Parameter, with_values
from jaxstruct._runtime import Job
from jaxstruct._runtime.batch import Lane, Work, is_parallel
from jaxstruct._runtime.family import Family
from jaxstruct._runtime.status import raise_for

_TAIL = checks.Domain("tail", "above 0 and at most 1", lambda x: (x > 0) & (x <= 1))


class Options(TypedDict, total=False):
    """The optional arguments of `expected`."""

    measure: str | None
    epsilon: ArrayLike
    tail: ArrayLike
    width: ArrayLike
    schedule: str


class Problem(PyTree):
    """The arguments of `expected`, apart from the algorithm, whose parameters are varied."""

    job: Job  # without its algorithm
    tail: Array
    width: Array
    family: Family = static(None)
    runs: int = static(0)
    measure: str = static("")
    parallel: bool = static(False)

    def reseeded(self, index: int | Array) -> "Problem":
        job = self.job._replace(key=random.child(self.job.key, index))
        return dataclasses.replace(self, job=job)


def make_problem(
    key: Array, env: object, algorithm: object, horizon: float, runs: int, options: Options
) -> tuple[Problem, PyTree]:
    """Check the arguments. Return the problem, and the algorithm as its family completed it."""
    fits = (
        x
        for x in FAMILIES
        if isinstance(env, x.gradients.environment_type) or (x.takes_mdp and callable(env))
    )
    family = next(fits, None)
    if family is None:
        kinds = ", ".join(one.gradients.environment_type.__name__ for one in FAMILIES)
        raise checks.InputError(f"env must be one of {kinds}, not {type(env).__name__}")
    measure = options["measure"] or next(iter(family.gradients.measures))
    if measure not in list(family.gradients.measures):
        known = ", ".join(family.gradients.measures)
        raise checks.InputError(f"measure must be one of {known}, not {measure!r}")
    job = family.gradients.job(key, env, algorithm, horizon, measure, options["epsilon"])
    return Problem(
        job=job._replace(algorithm=None),
        tail=_TAIL.scalar(options["tail"]),
        width=checks.positive("width").scalar(options["width"]),
        family=family,
        runs=checks.whole_number("runs", runs, 1, limits.RUNS),
        measure=measure,
        parallel=is_parallel(options["schedule"]),
    ), job.algorithm


class _Outcome(NamedTuple):
    value: Array
    censored: Array | None
    status: Array
    probe_status: Array  # of a variant after the first, for which the error must say more


@functools.cache
def _lane(varied: tuple[Parameter, ...]) -> Lane:
    @jax.jit
    def lane(index: Array, shared: tuple[Problem, PyTree, list[Array]]) -> _Outcome:
        problem, algorithm, table = shared
        variant, seed = jnp.divmod(index, problem.runs)
        algorithm = with_values(algorithm, varied, [column[variant] for column in table])
        program = problem.family.simulator.program(problem.parallel)
        run = program(*problem.reseeded(seed).job._replace(algorithm=algorithm))
        censored = problem.family.gradients.censored.get(problem.measure)
        share = None if censored is None else checks.floats(censored(run))
        value = problem.family.gradients.measures[problem.measure](run)
        return _Outcome(value, share, run.status * (variant == 0), run.status * (variant > 0))

    return lane


def scores(
    problem: Problem, algorithm: PyTree, varied: list[Parameter], table: list[Array]
) -> tuple[Array, Array | None]:
    """Return [variant, run] scores, whose mean over runs is each variant's objective.

    For a measure that the horizon censors, return each variant's share of such values too.

    `table` holds each varied parameter's value in each variant. All variants share their seeds.
    For a tail average a score is q + max(x − q, 0) / tail, with q the quantile where the tail
    begins (Rockafellar and Uryasev, 2000), so the scores' spread gives its standard error too.
    """
    size = problem.runs * (len(table[0]) if table else 1)
    checks.within_limit("runs × (2 × parameters + 1)", size, 10 * limits.RUNS)
    work = Work(
        _lane(tuple(varied)), (problem, algorithm, table), problem.parallel, problem.job.horizons()
    )
    found = jax.tree.map(lambda x: x.reshape(-1, problem.runs), work.run(size))
    values, censored = found.value, found.censored
    if table:
        names, shapes = tuple(x.name for x in varied), (("values", values.shape, float),)
        arrays = values, found.status.max(), found.probe_status.max(1), *table
        values = call_on_host(_unless_a_probe_failed, shapes, *arrays, names=names)["values"]
    return _tail_scores(values, problem.tail), None if censored is None else censored.mean(1)


def _unless_a_probe_failed(
    values: np.ndarray,
    status: np.ndarray,
    probe_status: np.ndarray,
    *table: np.ndarray,
    names: tuple[str, ...],
) -> dict[str, np.ndarray]:
    """Refuse, even under `jit`, a derivative that would be NaN where the value is not."""
    for *member, variant in np.argwhere(probe_status * (status == 0)[..., None]):
        for name, column in zip(names, table, strict=True):
            centre, probed = column[*member, 0], column[*member, variant]
            if (moved := centre != probed).any():
                with probing(name, centre[moved][0], probed[moved][0]):
                    raise_for(probe_status[*member, variant])
    return {"values": values}


@contextlib.contextmanager
def probing(name: str, centre: ArrayLike, probed: ArrayLike) -> Iterator[None]:
    """Make an error name the point of a finite difference at which it arose."""
    try:
        yield
    except ValueError as error:
        if checks.is_traced(centre, probed):
            raise
        raise checks.InputError(
            f"the derivative at {name} = {centre:.4g} probes {name} = {probed:.4g}, where {error}; "
            "use a smaller width, or a scale that stays in range"
        ) from error


@jax.jit
def _tail_scores(values: Array, tail: Array) -> Array:
    runs = values.shape[1]
    edge = jnp.sort(values)[
        :, jnp.clip(jnp.floor(runs * (1 - tail)).astype(int), 0, runs - 1), None
    ]
    return jnp.where(tail == 1, values, edge + jnp.maximum(values - edge, 0) / _TAIL.or_nan(tail))


def mean_and_error(scores: Array) -> tuple[Array, Array]:
    """Return the mean over the last axis and its standard error, which is NaN for one run."""
    mean = scores.mean(-1)
    mean += (scores - mean[..., None]).mean(-1)  # recovers what a long float32 sum rounds away
    return mean, scores.std(-1, ddof=1) / scores.shape[-1] ** 0.5
