"""Expected results, differentiated by finite differences on common random numbers."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Unpack, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks
from jaxstruct._gradients.environments import OUTSIDE, PREFIX, Adjustable
from jaxstruct._gradients.parameters import Parameter, parameters_of, values_of, with_values
from jaxstruct._gradients.problems import (
    Options,
    Problem,
    RunOptions,
    make_problem,
    mean_and_error,
    probing,
    scores,
)
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.protocol import Learner
from jaxstruct._runtime.lanes import not_differentiable
from jaxstruct._runtime.measures import Record

_FIRST_ORDER_ONLY = (
    "an expected result has first derivatives only, and those of sensitivity have none; for a "
    "curvature, subtract the derivatives that sensitivity gives at two values, with one key"
)


class Sensitivity(PyTree):
    """An expected result and its derivatives, each with its Monte Carlo standard error.

    `derivative` and `derivative_se` map a parameter's name to an array of its shape. For a time
    such as "conv", `censored` is the share of agents or runs that had not reached it by the
    horizon; for other measures it is None.
    """

    value: Array
    value_se: Array
    derivative: dict[str, Array]
    derivative_se: dict[str, Array]
    censored: Array | None = None


def expected(
    key: Array,
    env: object,
    learner: object,
    horizon: float,
    *,
    runs: int,
    measure: str | Callable[..., ArrayLike] | None = None,
    record: Record | None = None,
    epsilon: ArrayLike | None = None,
    tail: ArrayLike = 1.0,
    width: ArrayLike = 0.5,
    schedule: str = "auto",
    **options: Unpack[RunOptions],
) -> Array:
    """The mean of a measure over `runs` seeds: a scalar that `jax.grad`, `jit` and `vmap` accept.

    Its derivative in a float parameter of `learner` is a central finite difference between runs on
    the same seeds. So it estimates the slope of the expected result averaged over ± `width` on that
    parameter's scale: logit δ, ln α, and ln |x| for most others. A gradient in k numbers costs
    2k + 1 evaluations, in one batch.

    Args:
        env: An MDP, a `colme` or `teams` population or a bandit, or a function that returns one.
        learner: A learner, a `colme` algorithm, a `teams.team` or a bandit policy.
        measure: In an MDP, "regret" (the default), "pseudo_regret", "misclustering_ratio" or
            "misclustering_bias", at the horizon; and where a run has them, "discounted_gaps",
            "large_gaps" or "time_to_solve". For ColME, "conv" (the default), the final "error", the
            "mean_error" over 100 checkpoints, or for recorded samples the "held_out_error". For a
            bandit, "regret" (the default), "pseudo_regret" or "simple_regret".
        epsilon: The ε of "conv" or "large_gaps".
        tail: Average only this share of the runs, the worst.
        width: Smaller means less bias and more noise.
    """
    own = Options(
        measure=measure, record=record, epsilon=epsilon, tail=tail, width=width, schedule=schedule
    )
    env = Adjustable(env).built()
    return expectation(*make_problem(key, env, learner, horizon, runs, own | options))


DEFAULTS = expected.__kwdefaults__ or {}  # of its options


def expected_regret(
    key: Array, mdp: MDP, learner: Learner, horizon: float, *, runs: int, **options: Unpack[Options]
) -> Array:
    """`expected` for the final regret."""
    return expected(key, mdp, learner, horizon, runs=runs, **options | {"measure": "regret"})


def sensitivity(
    key: Array,
    env: object,
    learner: object,
    horizon: float,
    *,
    runs: int,
    wrt: str | Sequence[str],
    scales: Mapping[str, str] | None = None,
    **options: Unpack[Options],
) -> Sensitivity:
    """`expected`, with its options, and its derivatives in the parameters named by `wrt`.

    Those are float parameters of the learner, or of the environment: a population's `sigma` or
    `rates`, or a keyword argument of a function such as `partial(envs.four_room, slip=0.1)`. If
    both have a name, the environment's is "env.NAME". It warns if the measure is censored.

    Args:
        scales: The scales of the environment's parameters, as in `Learner.scales`. By default
            `slip` and `rates` are probabilities, and the others relative.
    """
    objective = Objective(key, env, learner, horizon, runs, scales, options)
    varied = objective.named("wrt", wrt)
    found = objective.differences(varied, objective.values(varied))
    warn_if_censored(found.censored)
    return found


CENSORED = "the measure is censored"


def warn_if_censored(share: Array | None) -> None:
    if share is not None and not checks.is_traced(share):
        checks.warn_if(share > 0, censoring(float(share)))


def censoring(share: float) -> str:
    return (
        f"{CENSORED} at the horizon for {100 * share:.3g}% of the agents or runs, so it and its "
        "derivatives are understated; use a longer horizon"
    )


class Objective:
    """An expected result, as a function of the parameters of the algorithm and the environment."""

    def __init__(
        self,
        key: Array,
        env: object,
        learner: object,
        horizon: float,
        runs: int,
        scales: Mapping[str, str] | None,
        options: Options,
    ) -> None:
        self._env, options = Adjustable(env, scales), cast(Options, DEFAULTS | options)
        self._make = lambda env: make_problem(key, env, learner, horizon, runs, options)
        self.problem, self.algorithm = self._make(self._env.built())

    def named(self, argument: str, given: object) -> list[Parameter]:
        """Return the parameters that an argument names."""
        known = {x.name: x for x in parameters_of(self.algorithm)}
        outer = [PREFIX * (name in known) + name for name in self._env.values]
        shown = [*known, *outer]
        known |= {
            x: self._env.parameter(x) for x in (*outer, *(PREFIX + x for x in self._env.values))
        }
        names = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        for name in names or [None]:
            if not isinstance(name, str) or name not in known:
                raise checks.InputError(
                    f"in {argument}, {name!r} is not a float parameter here; choose from "
                    f"{', '.join(shown)}"
                )
        return [known[str(name)] for name in dict.fromkeys(names)]

    def values(self, varied: list[Parameter]) -> list[Array]:
        return [
            checks.floats(self._env.values[x.name.removeprefix(PREFIX)])
            if x.leaf == OUTSIDE
            else values_of(self.algorithm, [x])[0]
            for x in varied
        ]

    def at(
        self, varied: list[Parameter], values: list[Array], seed: int | None = None
    ) -> tuple[Problem, PyTree]:
        """Return the problem and the algorithm at those values, on other seeds if one is given."""
        pairs = list(zip(varied, values, strict=True))
        outer = {x.name: value for x, value in pairs if x.leaf == OUTSIDE}
        problem = self._make(self._env.built(outer))[0] if outer else self.problem
        own = [(x, value) for x, value in pairs if x.leaf != OUTSIDE]
        algorithm = with_values(self.algorithm, [x for x, _ in own], [value for _, value in own])
        return problem if seed is None else problem.reseeded(seed), algorithm

    def differences(
        self, varied: list[Parameter], values: list[Array], seed: int | None = None
    ) -> Sensitivity:
        found = central_differences(
            *self.at(varied, values, seed), [x for x in varied if x.leaf != OUTSIDE]
        )
        slopes, errors = dict(found.derivative), dict(found.derivative_se)

        def probed(index: int, value: Array) -> Array:
            with probing(varied[index].name, values[index], value):
                point = self.at(varied, [*values[:index], value, *values[index + 1 :]], seed)
                return scores(*point, [], [])[0][0]

        for index, parameter in enumerate(varied):
            if parameter.leaf == OUTSIDE:
                low, high, factor = parameter.neighbours(values[index], self.problem.width)
                rises = probed(index, high) - probed(index, low)
                slopes[parameter.name], errors[parameter.name] = mean_and_error(factor * rises)
        return dataclasses.replace(found, derivative=slopes, derivative_se=errors)


def central_differences(
    problem: Problem, algorithm: PyTree, varied: list[Parameter]
) -> Sensitivity:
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
    results, censored = measured(problem, algorithm, table)
    value, value_se = mean_and_error(results[0])
    stretch = jnp.concatenate([jnp.zeros(0), *factors])
    rise, rise_se = mean_and_error(results[2::2] - results[1::2])
    slope, slope_se = rise * stretch, rise_se * abs(stretch)

    def by_name(flat: Array) -> dict[str, Array]:
        parts = jax.lax.split(flat, [value.size for value in values]) if values else []
        return {
            p.name: part.reshape(v.shape) for p, part, v in zip(varied, parts, values, strict=True)
        }

    return Sensitivity(
        censored=None if censored is None else censored[0],
        value=value,
        value_se=value_se,
        derivative=by_name(slope),
        derivative_se=by_name(slope_se),
    )


@jax.custom_jvp
def expectation(problem: Problem, algorithm: PyTree) -> Array:
    return mean_and_error(scores(problem, algorithm, [], [])[0][0])[0]


def _expectation_jvp(
    primals: tuple[Problem, PyTree], tangents: tuple[Problem, PyTree]
) -> tuple[Array, Array]:
    (problem, algorithm), changes = primals, jax.tree.leaves(tangents[1])
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[0])):
        raise TypeError(
            "jax.grad of an expected result reaches the learner's parameters only; "
            "for the environment's, use sensitivity"
        )
    varied = [p for p in parameters_of(algorithm) if not isinstance(changes[p.leaf], SymbolicZero)]
    found = central_differences(problem, algorithm, varied)
    terms = [(found.derivative[p.name] * changes[p.leaf]).sum() for p in varied]
    return found.value, jnp.stack(terms).sum()


expectation.defjvp(_expectation_jvp, symbolic_zeros=True)
