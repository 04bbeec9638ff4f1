"""One run of mean estimation, measured as it goes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._colme.classes import class_targets
from jaxstruct._colme.protocol import Algorithm
from jaxstruct._colme.simulation import state as online
from jaxstruct._colme.simulation.populations import Population
from jaxstruct._colme.simulation.results import Measures, Run
from jaxstruct._core import PyTree, floats, random, schedule, static
from jaxstruct._runtime import Status


class Request(PyTree):
    times: Array
    epsilons: Array
    class_time: bool = static(False)


class _Progress(NamedTuple):
    state: online.State
    last_far: Array  # [epsilon, agent] the last step with an error above ε
    last_wrong: Array  # [agent] the last step with a wrong class


def true_means(key: Array, population: Population) -> tuple[Array | None, Array | None]:
    """Return this run's class labels and true means."""
    labels = population.draw_labels(random.child(key, online.LABELS))
    return labels, None if population.levels is None else population.levels[labels]


def run_once(key: Array, population: Population, algorithm: Algorithm, request: Request) -> Run:
    labels, means = true_means(key, population)
    sample_key, size = random.child(key, online.SAMPLES), population.n_agents
    start = online.begin(
        key, algorithm, size, population.dimension, means, is_ragged=population.is_ragged
    )
    status = jnp.where(population.is_valid(), start.status, int(Status.INVALID_SAMPLES))
    start = dataclasses.replace(start, status=status)

    def advance(state: online.State) -> online.State:
        return online.advance(state, population.sample(sample_key, means, state.time))

    def result(end: online.State, **measures: Any) -> Run:
        measures["held_out_error"] = population.held_out_error(sample_key, end.estimates)
        measures["messages"] = jnp.where(end.status == Status.OK, end.messages, jnp.nan)
        return Run(times=request.times, estimates=end.estimates, status=end.status, **measures)

    if labels is None or means is None or population.levels is None:
        return result(lax.while_loop(lambda state: state.time < request.times[-1], advance, start))

    targets, true_sizes = class_targets(population.levels, labels, algorithm.eta)
    members = jnp.zeros(len(population.levels), jnp.int32).at[labels].add(1)

    def by_class(values: Array) -> Array:
        sums = sum_by_label(values, labels, members.size)
        return (sums.T / jnp.maximum(members, 1)).T

    def errors(state: online.State) -> Array:
        gaps = state.estimates - targets
        return abs(gaps) if gaps.ndim == 1 else jnp.linalg.norm(gaps, axis=1)

    def measured_step(now: _Progress) -> _Progress:
        state, last_wrong = advance(now.state), now.last_wrong
        far = ~(errors(state) <= request.epsilons[:, None])
        if request.class_time:
            kept, right, possible = algorithm.count_peers(state.memory, means, true_sizes)
            last_wrong = jnp.where((kept == right) & (right == possible), last_wrong, state.time)
        return _Progress(state, jnp.where(far, state.time, now.last_far), last_wrong)

    def to_checkpoint(
        carry: tuple[_Progress, Array], stop: Array
    ) -> tuple[tuple[_Progress, Array], Array]:
        now = lax.while_loop(lambda now: now.state.time < stop, measured_step, carry[0])
        kept, right, _ = algorithm.count_peers(now.state.memory, means, true_sizes)
        latest = jnp.stack([errors(now.state), floats(right) / floats(kept)], 1)
        if not population.is_ragged:
            return (now, latest), by_class(latest)
        is_known = ~jnp.isnan(latest[:, :1])  # an agent with no estimate yet has no error
        return (now, latest), by_class(jnp.hstack([jnp.nan_to_num(latest), floats(is_known)]))

    never = jnp.zeros((request.epsilons.size, size), jnp.int32)
    first = _Progress(start, never, jnp.zeros(size, jnp.int32)), jnp.zeros((size, 2))
    ((end, last_far, last_wrong), latest), curves = lax.scan(to_checkpoint, first, request.times)

    each = Measures(
        error=latest[:, :1],
        precision=latest[:, 1:],
        conv=floats(last_far.T + 1),
        unsettled=floats(end.time == last_far.T),
        class_time=floats(last_wrong + 1) if request.class_time else None,
    )
    classes = dataclasses.replace(
        jax.tree.map(by_class, each), error=curves[..., 0].T, precision=curves[..., 1].T
    )
    overall = jax.tree.map(lambda x: (x.T * members).sum(-1) / size, classes)
    if population.is_ragged:
        known = jnp.where(members > 0, curves[..., 2], 1)
        classes = dataclasses.replace(classes, error=classes.error / known.T)
        overall = dataclasses.replace(
            overall, error=overall.error * size / (known * members).sum(-1)
        )
    overall, classes, each = jax.tree.map(
        lambda x: jnp.where(end.status == Status.OK, x, jnp.nan), (overall, classes, each)
    )
    truth = {"means": means, "class_means": population.levels, "class_sizes": members}
    return result(end, overall=overall, by_class=classes, by_agent=each, **truth)


def sum_by_label(values: Array, labels: Array, count: int) -> Array:
    """Sum [agent, ...] values by class, in an order that is the same on every call."""
    if not schedule.is_parallel():
        return jax.ops.segment_sum(values, labels, count)

    # On a GPU, that would add colliding floats in no fixed order.
    def total(label: Array) -> Array:
        return jnp.where(labels == label, values.T, 0).sum(-1).T

    return lax.map(total, jnp.arange(count), batch_size=min(count, 16))
