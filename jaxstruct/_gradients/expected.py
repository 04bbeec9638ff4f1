"""Expected results, differentiated by paired runs."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxstruct._core.pytree import PyTree
from jaxstruct._gradients.parameters import Parameter, named, parameters_of, values_of
from jaxstruct._gradients.problems import WIDTH, Problem, make_problem, mean_and_error, scores
from jaxstruct._learners.protocol import Learner
from jaxstruct._mdp.model import MDP


class Sensitivity(PyTree):
    """An expected result and its derivatives, each with its Monte Carlo standard error.

    `derivative` and `derivative_se` map a parameter's name to an array of its shape.
    """

    value: Array
    value_se: Array
    derivative: dict[str, Array]
    derivative_se: dict[str, Array]


def expected(
    key: Array,
    env: Any,
    learner: Any,
    horizon: float,
    *,
    runs: int,
    measure: str | None = None,
    epsilon: ArrayLike = 0.01,
    tail: ArrayLike = 1.0,
    width: ArrayLike = WIDTH,
    schedule: str = "auto",
) -> Array:
    """The mean of a measure over `runs` seeds: a scalar that `jax.grad`, `jit` and `vmap` accept.

    Its derivative in a float parameter of `learner` is a central difference between runs on the
    same seeds. So it estimates the slope of the expected result averaged over ± `width` on that
    parameter's scale: logit δ, ln α, and ln |x| for most others. A gradient in k numbers costs
    2k + 1 evaluations, in one batch.

    Args:
        env: An MDP, or a `colme` population.
        learner: A learner, or a `colme` algorithm.
        measure: In an MDP, "regret" (the default), "pseudo_regret", "misclustering_ratio" or
            "misclustering_bias", at the horizon. For ColME, "conv" (the default), the final
            "error", or the "mean_error" over 100 checkpoints.
        epsilon: The ε of "conv".
        tail: Average only this share of the runs, the worst.
        width: Smaller means less bias and more noise.
    """
    return expectation(
        *make_problem(
            key,
            env,
            learner,
            horizon,
            runs=runs,
            measure=measure,
            epsilon=epsilon,
            tail=tail,
            width=width,
            schedule=schedule,
        )
    )


def expected_regret(
    key: Array, mdp: MDP, learner: Learner, horizon: float, *, runs: int, **options: Any
) -> Array:
    """`expected` for the final regret."""
    return expected(key, mdp, learner, horizon, runs=runs, measure="regret", **options)


def sensitivity(
    key: Array,
    env: Any,
    learner: Any,
    horizon: float,
    *,
    runs: int,
    wrt: str | Sequence[str],
    **options: Any,
) -> Sensitivity:
    """`expected`, with its options, and its derivatives in the parameters named by `wrt`."""
    problem, subject = make_problem(key, env, learner, horizon, runs=runs, **options)
    return paired(problem, subject, named(subject, wrt))


def paired(problem: Problem, subject: Any, varied: list[Parameter]) -> Sensitivity:
    """Variant 0 is the subject itself; 2i + 1 and 2i + 2 lower and raise its i-th number."""
    values = values_of(subject, varied)
    count, first, table, factors = sum(value.size for value in values), 0, [], []
    for parameter, value in zip(varied, values, strict=True):
        low, high, factor = parameter.neighbours(value.ravel(), problem.width)
        own = jnp.arange(value.size)
        column = jnp.tile(value.ravel(), (2 * count + 1, 1))
        column = (
            column.at[2 * (first + own) + 1, own].set(low).at[2 * (first + own) + 2, own].set(high)
        )
        table.append(column.reshape(-1, *value.shape))
        factors.append(factor)
        first += value.size

    results = scores(problem, subject, varied, table)
    value, value_se = mean_and_error(results[0])
    rise, rise_se = mean_and_error(results[2::2] - results[1::2])
    slope, slope_se = rise * jnp.concatenate(factors), rise_se * abs(jnp.concatenate(factors))

    def by_name(flat: Array) -> dict[str, Array]:
        parts = jax.lax.split(flat, [value.size for value in values])
        return {
            p.name: part.reshape(v.shape) for p, part, v in zip(varied, parts, values, strict=True)
        }

    return Sensitivity(
        value=value, value_se=value_se, derivative=by_name(slope), derivative_se=by_name(slope_se)
    )


@jax.custom_jvp
def expectation(problem: Problem, subject: Any) -> Array:
    return mean_and_error(scores(problem, subject, [], [])[0])[0]


def _expectation_jvp(
    primals: tuple[Problem, Any], tangents: tuple[Problem, Any]
) -> tuple[Array, Array]:
    (problem, subject), changes = primals, jax.tree.leaves(tangents[1])
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[0])):
        raise TypeError("an expected result can be differentiated in the learner's parameters only")
    varied = [p for p in parameters_of(subject) if not isinstance(changes[p.leaf], SymbolicZero)]
    found = paired(problem, subject, varied)
    terms = [(found.derivative[p.name] * changes[p.leaf]).sum() for p in varied]
    return found.value, jnp.stack(terms).sum()


expectation.defjvp(_expectation_jvp, symbolic_zeros=True)
