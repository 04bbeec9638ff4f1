"""Stops a run and goes on with it later, with exactly the results of an unbroken run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._core import InputError, PyTree, checks, limits, random
from jaxstruct._mdp.engine.results import Snapshot, Trace
from jaxstruct._mdp.model import MDP
from jaxstruct._runtime import Status


class Leg(PyTree):
    """Run until time `until`, from the snapshot `start` unless that is None or at time 0.

    For a batch, `start` has a leading axis, and `runs` holds its rows' run numbers, rising.
    """

    until: Array
    start: Snapshot | None = None
    runs: Array | None = None

    def of_run(self, number: Array) -> "Leg":
        if self.runs is None:
            return self
        row = jnp.searchsorted(self.runs, number, method="scan_unrolled")
        return Leg(until=self.until, start=jax.tree.map(lambda x: x[row], self.start))


def stamp_of(key: Array, mdp: MDP) -> Array:
    """Hash what must not change between legs. Rounding may, so the floats are made coarse."""
    rewards = jnp.nan_to_num(
        (mdp.rewards - mdp.reward_range[0]) / jnp.ptp(mdp.reward_range), neginf=-1
    )
    coarse = [lax.convert_element_type(x * 1021, jnp.int32) for x in (mdp.probabilities, rewards)]
    numbers = jnp.concatenate([x.ravel() for x in (mdp.successors, *coarse)])
    return random.bits(key, numbers, jnp.arange(numbers.size))[0].sum(dtype=jnp.uint32)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _plain(tree: Any) -> list[Array]:
    return [jax.random.key_data(x) if _is_key(x) else jnp.asarray(x) for x in jax.tree.leaves(tree)]


def snapshot(stamp: Array, time: Array, tree: Any, curves: Array, trace: Trace | None) -> Snapshot:
    return Snapshot(time=time, stamp=stamp, arrays=_plain(tree), curves=curves, trace=trace)


def restored(
    start: Snapshot, stamp: Array, tree: Any, curves: Array, trace: Trace | None
) -> tuple[Any, ...]:
    """Replace the parts of a fresh run by a snapshot's, and add whether it is of this run."""

    def form(own: Snapshot) -> Any:
        arrays = [(x.shape, x.dtype) for x in own.arrays]
        return arrays, own.curves.shape[1], jax.tree.structure(own.trace)

    def chosen(fresh: Array, kept: Array) -> Array:
        if fresh.shape != kept.shape:  # a longer run has more rows
            kept = fresh.at[: len(kept)].set(kept[: len(fresh)])
        return jnp.where(start.time > 0, kept, fresh)

    fresh = snapshot(stamp, start.time, tree, curves, trace)
    if form(fresh) != form(start):
        raise InputError("resume is from a run with another MDP, learner, precision or options")
    leaves, structure = jax.tree.flatten(tree)
    leaves = [
        jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if _is_key(old) else new
        for old, new in zip(leaves, map(chosen, fresh.arrays, start.arrays), strict=True)
    ]
    rows = jax.tree.map(chosen, (curves, trace), (start.curves, start.trace))
    return jax.tree.unflatten(structure, leaves), *rows, (start.time == 0) | (start.stamp == stamp)


def status_after(status: Array, first: Array, is_same: Array) -> Array:
    """Return the status to resume with, given the stored one and that of a fresh start."""
    return jnp.where(
        is_same, jnp.where(first == Status.OK, status, first), int(Status.INVALID_RESUME)
    )


def from_user(resume: Any, times: Array, runs: int | None) -> tuple[Leg, np.ndarray]:
    """Check `resume=`. Return its leg, and its checkpoints and then the later `times`."""
    start = getattr(resume, "state", resume)
    if not isinstance(start, Snapshot):
        raise InputError("resume must be a run that was made with resumable=True, or its state")
    if start.time.shape != (() if runs is None else (runs,)):
        raise InputError(
            f"resume holds {start.time.size:,} runs; go on with the same function and number"
        )
    own, done = np.asarray(times), start.times[-1]
    if own[-1] < done:
        raise InputError(f"the horizon counts all steps, and {done:,} have been taken already")
    joined = np.append(start.times, own[own > done]).astype(np.int32)
    checks.within_limit("the number of checkpoints", joined.size, limits.CHECKPOINTS)
    numbers = None if runs is None else jnp.arange(runs, dtype=jnp.int32)
    return Leg(
        until=jnp.asarray(own[-1]), start=dataclasses.replace(start, times=()), runs=numbers
    ), joined
