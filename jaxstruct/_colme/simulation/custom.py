"""Populations made of a user's own functions."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme import limits
from jaxstruct._colme.parameters import traceable
from jaxstruct._colme.sample_checks import checked_dimension
from jaxstruct._colme.simulation.populations import Population
from jaxstruct._core import checks, random

OfKey = Callable[[Array, Array], ArrayLike]


class Custom(Population):
    sample_function: OfKey
    means_function: OfKey

    drifts: ClassVar[bool] = True

    @property
    def is_ragged(self) -> bool:
        return True

    def true_means(self, key: Array, time: Array) -> Array:
        return checks.floats(self.means_function(key, time))

    def values(self, key: Array, means: Array | None, time: Array) -> Array:
        assert means is not None
        return checks.floats(self.sample_function(random.child(key, time), means))


def population(sample: OfKey, means: OfKey) -> Population:
    """A population of your own, whose means may drift and whose noise may be anything.

    Errors, true classes and what an oracle is told are those of the means at each step.
    `run.means` holds the means of the last step. Since classes may change, `run.by_class` has one
    group, of all agents; use `record` for measures of groups of your own.

    Both functions must be traceable. The numbers in a `jax.tree_util.Partial` are traced, so new
    values cause no new compilation. No offset is taken from the samples, so in float32 they must
    lie within about 8,000 σ of 0. There may be 2,000,000 agents, or 5,000 if the means are vectors.

    Args:
        sample: `sample(key, means)` returns one sample for each agent, in the shape of the means,
            with NaN for none. Its key is new at every step.
        means: `means(key, time)` returns the `[agent]` or `[agent, d]` true means, which must be
            finite. `time` is 0 at the first step. Its key is the same at every step of a run, so
            what it draws, such as each agent's class, stays fixed within the run.

    Examples:
        >>> from jaxstruct import colme
        >>> def sample(key, means):
        ...     return means + jax.random.laplace(key, means.shape)
        >>> def means(key, time):
        ...     return jnp.array([0.0, 1.0]) * time
        >>> colme.draw(jax.random.key(0), colme.population(sample, means), 3)[0].tolist()
        [[0.0, 0.0], [0.0, 1.0], [0.0, 2.0]]
    """
    sample, means = traceable("sample", sample), traceable("means", means)
    key = jax.eval_shape(jax.random.key, 0)
    first = _result(means, key, jax.ShapeDtypeStruct((), jnp.int32))
    if first.ndim not in (1, 2):
        raise checks.InputError(
            f"means(key, time) must return shape [agent] or [agent, d], not {list(first.shape)}"
        )
    dimension = checked_dimension(first.shape[1]) if first.ndim == 2 else None
    most = limits.DENSE_AGENTS if dimension else limits.AGENTS
    size = checks.whole_number("the number of agents", first.shape[0], 1, most)
    if (shape := _result(sample, key, first).shape) != first.shape:
        raise checks.InputError(
            f"sample(key, means) must return the shape of the means, {list(first.shape)}, "
            f"not {list(shape)}"
        )
    return Custom(
        sample_function=sample,
        means_function=means,
        levels=None,
        labels=None,
        n_agents=size,
        dimension=dimension,
    )


def _result(function: OfKey, *arguments: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    shape: jax.ShapeDtypeStruct = jax.eval_shape(lambda *x: checks.floats(function(*x)), *arguments)
    return shape
