"""The named algorithms."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxstruct._colme import limits
from jaxstruct._colme.dense import Dense
from jaxstruct._colme.graphs import checked_edges
from jaxstruct._colme.on_graph import Consensus, Messages
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.strategies import Strategy, restricted_round_robin
from jaxstruct._colme.view import ETA, EXPONENT
from jaxstruct._colme.weightings import Weighting, simple_weighting
from jaxstruct._core import checks
from jaxstruct._core.checks import SIGMA

DEFAULT_DELTA = 0.001


def collaborative(
    sigma: ArrayLike,
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    strategy: Strategy = restricted_round_robin,
    weighting: Weighting = simple_weighting,
    eta: ArrayLike = 0.0,
    radius_scale: ArrayLike = 1.0,
    alpha: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
) -> Algorithm:
    """ColME, Algorithm 9 of Asadi (2022). All agents perceive, then all query, then all estimate.

    With a positive `eta` and `class_uniform_weighting` it is η-ColME. Numbers are traced.

    Args:
        sigma: The samples' sub-Gaussian scale: a Gaussian's standard deviation, or 0.5 for samples
            in [0, 1].
        delta: The risk.
        strategy: `(key, view, members) -> [agent]` peers; one out of range means no query.
        weighting: `(view) -> [peer, agent]` non-negative scores.
        eta: Agents whose means are within this gap share a class, and estimate its mean.
        radius_scale: Multiplies every confidence radius.
        alpha: Multiplies the scores by `overlap_power`: with the default weighting, 0 is simple
            and 1 is soft.
        temperature: Weighs peers by `soft_class` in the estimate. Queries keep the hard class.
    """
    if not (callable(strategy) and callable(weighting)):
        raise checks.InputError("strategy and weighting must be functions, like soft_weighting")
    parameters = _parameters(sigma, delta, eta, radius_scale)
    if alpha is not None:
        parameters["alpha"] = EXPONENT.scalar(alpha)
    if temperature is not None:
        parameters["temperature"] = checks.TEMPERATURE.scalar(temperature)
    return Dense(strategy=strategy, weighting=weighting, **parameters)


def local(*, eta: ArrayLike = 0.0) -> Algorithm:
    """The baseline with no collaboration. `eta` only sets the mean that errors refer to."""
    return Algorithm(**_parameters(0.0, 0.5, eta, 1.0))


def oracle(*, eta: ArrayLike = 0.0) -> Algorithm:
    """Each agent is told its true class, cycles over it, and weighs its peers by their samples."""
    parameters = _parameters(0.0, 0.5, eta, 1.0)
    return Dense(
        strategy=restricted_round_robin, weighting=simple_weighting, oracle=True, **parameters
    )


def b_colme(
    sigma: ArrayLike,
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    edges: Any = None,
    depth: int = 4,
    eta: ArrayLike = 0.0,
    radius_scale: ArrayLike = 1.0,
) -> Algorithm:
    """B-ColME (Galante et al., 2025): pool the samples of the peers up to `depth` edges away.

    An edge is cut for good once its ends' intervals part. Time and memory are linear in the number
    of edges. Where the graph has cycles within that depth, a peer counts once per path.

    Args:
        edges: [E, 2] undirected pairs of agents; by default `random_regular_graph(n_agents)`.
    """
    depth = checks.whole_number("depth", depth, 1, limits.MESSAGE_DEPTH)
    return Messages(depth=depth, **_graph(edges), **_parameters(sigma, delta, eta, radius_scale))


def c_colme(
    sigma: ArrayLike,
    delta: ArrayLike = DEFAULT_DELTA,
    *,
    edges: Any = None,
    eta: ArrayLike = 0.0,
    radius_scale: ArrayLike = 1.0,
) -> Algorithm:
    """C-ColME (Galante et al., 2025): mix the local mean with a running consensus of neighbours.

    The consensus weighs k / (k + 1) after k steps. A cut resets k, and the reset spreads along the
    graph; the authors' code resets all agents at once, which no agent could know to do.
    An agent with no neighbour left uses its local mean. The arguments are those of `b_colme`.
    """
    return Consensus(**_graph(edges), **_parameters(sigma, delta, eta, radius_scale))


def _parameters(sigma: ArrayLike, delta: ArrayLike, eta: ArrayLike, scale: ArrayLike) -> dict:
    return {
        "sigma": SIGMA.scalar(sigma),
        "delta": checks.DELTA.scalar(delta),
        "eta": ETA.scalar(eta),
        "radius_scale": checks.RADIUS_SCALE.scalar(scale),
    }


def _graph(edges: Any) -> dict:
    if edges is None:
        return {"graph": None}
    pairs = checked_edges(edges)
    return {"graph": jnp.asarray(pairs.T), "fewest_agents": int(pairs.max(initial=-1)) + 1}
