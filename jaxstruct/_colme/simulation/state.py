"""The state of an algorithm during a run, and one step of it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._colme.builtin import BuiltIn, Knowledge, traits
from jaxstruct._colme.local import have_arrived
from jaxstruct._colme.parameters import in_default_precision
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.sample_checks import resolvable
from jaxstruct._colme.simulation.pickles import current_algorithm, current_fields
from jaxstruct._core import PyTree, checks, names, random
from jaxstruct._core.fusion import any_of, materialize
from jaxstruct._core.offsets import Offset, less, restored
from jaxstruct._runtime import Status

# The children of a run's key.
MEANS, SAMPLES, QUERIES = range(3)


class State(PyTree):
    """The state of an algorithm during a run. Fields other than these are private.

    Attributes:
        time: The number of steps taken.
        estimates: `[agent]` or `[agent, d]`; NaN once `status` is not OK. A built-in algorithm
            without a prior also gives NaN for an agent that has no sample, or none in its window.
        status: A `Status` value.
        means: The true means of the latest samples, if `init` was given them or the population
            knows them; otherwise None.
        algorithm: The algorithm that takes the steps.
        memory: What your own algorithm last returned. That of a built-in one is private.
        key: The source of every step's key.
        arrivals: Private; read `counts`.
        offset: Private: what is taken from all samples, if the first lay far from 0.
    """

    time: Array
    estimates: Array
    status: Array
    algorithm: Algorithm
    key: Array
    memory: object
    arrivals: Array | None  # [agent] its number of samples; None if no sample can be missing
    offset: Offset | None = None  # taken from all samples, if the first lay far from 0
    means: Array | None = None

    _printed = ("algorithm", "time", "estimates", "status")

    @property
    def counts(self) -> Array:
        """`[agent]` the number of samples that it has had, forgotten ones included."""
        if self.arrivals is None:
            return jnp.broadcast_to(self.time, (len(self.estimates),))
        return self.arrivals

    @property
    def messages(self) -> Array:
        """The number of messages that an agent has received, on average."""
        return checks.floats(self.algorithm.messages(self.memory, self.time))

    def __setstate__(self, fields: dict[str, object]) -> None:
        vars(self).update(current_fields(fields))


def checked_algorithm(
    algorithm: Algorithm, n_agents: int, has_means: bool, dimension: int | None = None
) -> Algorithm:
    example = "an instance of Algorithm, like collaborative(sigma=0.5)"
    algorithm = current_algorithm(checks.expect_type("algorithm", algorithm, Algorithm, example))
    if traits(algorithm).needs_means and not has_means:
        raise checks.InputError("the oracle must be given the agents' true means")
    if isinstance(algorithm, BuiltIn):
        algorithm = algorithm.sized(n_agents, dimension)
    return in_default_precision(type(algorithm).__name__, algorithm)


def first_memory(
    algorithm: Algorithm, key: Array, n_agents: int, dimension: int | None, gaps: bool
) -> object:
    """Call `init`, with those of the optional arguments that it takes."""
    own = names.parameters(algorithm.init)
    optional = {"dimension": dimension, "gaps": gaps}
    memory = algorithm.init(key, n_agents, **{x: optional[x] for x in optional if x in own})
    return _as_arrays(memory)


def _as_arrays(memory: object) -> object:
    """Give a memory's numbers types that will not change, so that a step compiles once."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), memory)


def told(state: State, means: Array) -> State:
    """Tell an oracle the true means. No other algorithm ever gets them."""
    algorithm, memory = state.algorithm, state.memory
    if not (isinstance(algorithm, BuiltIn) and algorithm.needs_means()):
        return state
    assert isinstance(memory, Knowledge)
    shared = algorithm.told(memory.shared, means)
    return dataclasses.replace(state, memory=memory._replace(shared=shared))


def advance(state: State, samples: Array) -> State:
    """Take one step. The samples and the estimates are less the offset."""
    time = state.time + 1
    samples = materialize(samples.T).T
    memory, estimates = _checked_step(state, random.child(state.key, time), samples)

    own = traits(state.algorithm)
    usable = resolvable(samples.T, 0 if own.takes_features else own.resolution)
    arrivals = state.arrivals
    if arrivals is not None:
        usable |= jnp.isnan(samples.T)
        arrivals += have_arrived(samples.T)
    is_settled = ~any_of(~jnp.ravel(usable)) | (state.status != Status.OK)
    status = jnp.where(is_settled, state.status, int(Status.INVALID_SAMPLES))
    estimates = materialize(jnp.where(status == Status.OK, estimates, jnp.nan))
    return dataclasses.replace(
        state, time=time, estimates=estimates, status=status, memory=memory, arrivals=arrivals
    )


def _checked_step(state: State, key: Array, samples: Array) -> tuple[object, Array]:
    """Call `step` in the units that the algorithm wants, and refuse results of the wrong form."""
    algorithm = state.algorithm
    if isinstance(algorithm, BuiltIn) and state.offset is not None:
        algorithm = algorithm.with_offset(state.offset)
    offset = None if algorithm.shift_invariant else state.offset
    result = algorithm.step(key, state.memory, restored(offset, samples))

    name = f"{type(algorithm).__name__}.step"
    if not (isinstance(result, tuple) and len(result) == 2):
        raise checks.InputError(f"{name} must return a pair: the memory and the estimates")
    memory, estimates = _as_arrays(result[0]), result[1]
    if not isinstance(estimates, Array) or estimates.shape != state.estimates.shape:
        raise checks.InputError(
            f"{name} must return the memory and then estimates of shape "
            f"{list(state.estimates.shape)}, not {_form(estimates)}"
        )
    if _form(memory) != _form(state.memory):
        raise checks.InputError(
            f"{name} must return a memory like that of init, {_form(state.memory)}, not "
            f"{_form(memory)}" + ("; init may take dimension" if estimates.ndim > 1 else "")
        )
    return memory, less(offset, estimates)


def _form(tree: object) -> str:
    return str(jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree))
