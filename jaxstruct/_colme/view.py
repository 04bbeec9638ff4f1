"""What an agent knows of its peers, and the class that it infers from that."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._colme.local import Local, of_agents
from jaxstruct._colme.noise import Noise
from jaxstruct._core import PyTree, checks
from jaxstruct._core.checks import SIGMA
from jaxstruct._stats import laplace

EXPONENT = checks.non_negative("alpha")
ETA = checks.non_negative("eta")


def radius(n: ArrayLike, *, sigma: ArrayLike, delta: ArrayLike, n_agents: ArrayLike) -> Array:
    """β of Lemma 11 of Asadi (2022): σ √(2 (1 + 1/n) ln(√(n + 1) · 8A / δ) / n), infinite at 0.

    >>> round(float(radius(100, sigma=0.5, delta=0.001, n_agents=200)), 4)
    0.2895
    """
    risk = laplace.log_risk(delta, 8 * checks.floats(n_agents))
    return jnp.where(jnp.asarray(n) > 0, SIGMA.or_nan(sigma) * laplace.radius(n, 2, risk), jnp.inf)


class View(PyTree):
    """The agents' memories. Tables are [peer, agent], so they broadcast against [agent] vectors.

    An agent is its own peer, always up to date. A peer never queried has count 0, mean 0 and an
    infinite radius, and one whose reply was too noisy to use has count 0. For vectors,
    `means` is [d, peer, agent] and `own_mean` is [d, 1, agent].

    Attributes:
        means: [peer, agent] the local mean that the peer last reported.
        counts: [peer, agent] the number of samples behind it, as floats.
        radii: [peer, agent] its confidence radius.
        own_mean: [agent] each agent's local mean.
        own_radius: The radius of each local mean: [agent], or one number if all are equal.
        eta: The largest gap within a class.
        last: [agent] the peer that each agent last queried; itself before any query.
        temperature: That of the algorithm, if it has one.
    """

    means: Array
    counts: Array
    radii: Array
    own_mean: Array
    own_radius: Array
    eta: Array
    last: Array
    temperature: Array | None = None


def blank_view(local: Local, radii: Array, eta: Array, temperature: Array | None) -> View:
    """Return the agents' memories before any sample."""
    *coordinates, size = local.means.shape
    return View(
        means=jnp.zeros((*coordinates, size, size)),
        counts=jnp.zeros((size, size)),
        radii=jnp.full((size, size), jnp.inf, local.means.dtype),
        own_mean=_own_mean(local),
        own_radius=radii,
        eta=eta,
        last=jnp.arange(size, dtype=jnp.int32),
        temperature=temperature,
    )


def with_own_means(view: View, local: Local, radii: Array) -> View:
    """Bring each agent's own mean, count and radius up to date."""
    view = dataclasses.replace(view, own_mean=_own_mean(local), own_radius=radii)
    return _stored(view, jnp.arange(local.n_agents, dtype=jnp.int32), local, None)


def with_replies(view: View, peer: Array, local: Local, noise: Noise) -> View:
    """Store the mean, count and radius of each agent's `peer`, which may be the agent itself."""
    agent = jnp.arange(peer.size, dtype=jnp.int32)
    listens = noise.listens(agent, peer)
    view = _stored(view, peer, local, None if listens is None else listens | (peer == agent))
    return dataclasses.replace(view, last=jnp.where(peer == agent, view.last, peer))


def _own_mean(local: Local) -> Array:
    return local.means[:, None] if local.means.ndim > 1 else local.means


def _stored(view: View, peer: Array, local: Local, is_used: Array | None) -> View:
    cells = peer * peer.size + jnp.arange(peer.size, dtype=jnp.int32)  # one index is the fastest

    def store(table: Array, values: Array) -> Array:
        flat = table.reshape(*table.shape[:-2], -1).at[..., cells]
        return flat.set(
            values, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
        ).reshape(table.shape)

    counts = of_agents(checks.floats(local.counts), peer)
    return dataclasses.replace(
        view,
        means=store(view.means, of_agents(local.means, peer)),
        counts=store(view.counts, counts if is_used is None else jnp.where(is_used, counts, 0)),
        radii=store(view.radii, of_agents(view.own_radius, peer)),
    )


def gaps(view: View) -> Array:
    """[peer, agent] the distance between two means; for vectors, in the farthest coordinate."""
    gap = abs(view.means - view.own_mean)
    return gap.max(0) if gap.ndim > 2 else gap


@checks.typed
def optimistic_distance(view: View) -> Array:
    """[peer, agent] (4.2): the gap between two means, less both radii."""
    return gaps(view) - (view.own_radius + view.radii)


@checks.typed
def optimistic_class(view: View) -> Array:
    """[peer, agent] Definitions 23 and 27: whether the optimistic distance is at most η."""
    return optimistic_distance(view) <= view.eta


@checks.typed
def soft_class(view: View, temperature: ArrayLike) -> Array:
    """[peer, agent] σ((η − distance) / temperature): `optimistic_class` made smooth."""
    heard = view.radii + view.own_radius < jnp.inf  # or gradients would be NaN
    margin = view.eta - jnp.where(heard, optimistic_distance(view), 0)
    return jnp.where(heard, jax.nn.sigmoid(margin / checks.TEMPERATURE.or_nan(temperature)), 1)
