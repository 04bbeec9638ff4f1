"""Expected results, differentiated by finite differences on common random numbers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxstruct._core import PyTree
from jaxstruct._gradients.parameters import Parameter, named, parameters_of, values_of
from jaxstruct._gradients.problems import Problem, make_problem, mean_and_error, scores
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.protocol import Learner
from jaxstruct._runtime.lanes import not_differentiable

_FIRST_ORDER_ONLY = (
    "an expected result has first derivatives only, and those of sensitivity have none; for a "
    "curvature, subtract the derivatives that sensitivity gives at two values, with one key"
)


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
    width: ArrayLike = 0.5,
    schedule: str = "auto",
) -> Array:
    """The mean of a measure over `runs` seeds: a scalar that `jax.grad`, `jit` and `vmap` accept.

    Its derivative in a float parameter of `learner` is a central finite difference between runs on
    the same seeds. So it estimates the slope of the expected result averaged over ± `width` on that
    parameter's scale: logit δ, ln α, and ln |x| for most others. A gradient in k numbers costs
    2k + 1 evaluations, in one batch.

    Args:
        env: An MDP, a `colme` population or a bandit.
        learner: A learner, a `colme` algorithm or a bandit policy.
        measure: In an MDP, "regret" (the default), "pseudo_regret", "misclustering_ratio" or
            "misclustering_bias", at the horizon; and where a run has them, "discounted_gaps",
            "large_gaps" or "time_to_solve". For ColME, "conv" (the default), the final "error", the
            "mean_error" over 100 checkpoints, or for recorded samples the "held_out_error". For a
            bandit, "regret" (the default), "pseudo_regret" or "simple_regret".
        epsilon: The ε of "conv" or "large_gaps".
        tail: Average only this share of the runs, the worst.
        width: Smaller means less bias and more noise.
    """
    options: dict = {"measure": measure, "epsilon": epsilon, "tail": tail, "width": width}
    return expectation(
        *make_problem(key, env, learner, horizon, runs=runs, schedule=schedule, **options)
    )


DEFAULTS: dict[str, Any] = expected.__kwdefaults__ or {}  # of its options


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
    problem, algorithm = make_problem(key, env, learner, horizon, runs=runs, **DEFAULTS | options)
    return central_differences(problem, algorithm, named(algorithm, wrt))


def central_differences(problem: Problem, algorithm: Any, varied: list[Parameter]) -> Sensitivity:
    """Run the algorithm as it is, and with each of its varied numbers lowered and raised."""
    values = values_of(algorithm, varied)  # variants 2i + 1 and 2i + 2 move the i-th number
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

    measured = not_differentiable(lambda x, y, z: scores(x, y, varied, z), _FIRST_ORDER_ONLY)
    results = measured(problem, algorithm, table)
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
def expectation(problem: Problem, algorithm: Any) -> Array:
    return mean_and_error(scores(problem, algorithm, [], [])[0])[0]


def _expectation_jvp(
    primals: tuple[Problem, Any], tangents: tuple[Problem, Any]
) -> tuple[Array, Array]:
    (problem, algorithm), changes = primals, jax.tree.leaves(tangents[1])
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[0])):
        raise TypeError("an expected result can be differentiated in the learner's parameters only")
    varied = [p for p in parameters_of(algorithm) if not isinstance(changes[p.leaf], SymbolicZero)]
    found = central_differences(problem, algorithm, varied)
    terms = [(found.derivative[p.name] * changes[p.leaf]).sum() for p in varied]
    return found.value, jnp.stack(terms).sum()


expectation.defjvp(_expectation_jvp, symbolic_zeros=True)
