"""Runs in a centred and perhaps renumbered copy of the MDP, reported in the original's terms."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import random
from jaxstruct._core.offsets import restored
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import observed, shifted_counts
from jaxstruct._mdp.engine.recording import DRAWING, RELABELLING, Request
from jaxstruct._mdp.engine.results import Run, Trace
from jaxstruct._mdp.engine.truth import DrawnMDPs, GroundTruth, relabelled
from jaxstruct._mdp.model import centred, offset_of
from jaxstruct._mdp.protocol import Learner
from jaxstruct._mdp.relabel import Relabelling


def run_transformed(
    run_one: Callable[..., Run],
    key: Array,
    truth: GroundTruth | DrawnMDPs,
    learner: Learner,
    request: Request,
) -> Run:
    """Call `run_one` in the MDP without its offset, and add that to the rewards in the result."""
    if isinstance(truth, DrawnMDPs):
        truth = truth.truth(random.child(key, DRAWING))
    offset, mdp = offset_of(truth.mdp), dataclasses.replace(centred(truth.mdp), with_endings=None)
    truth = dataclasses.replace(truth, mdp=mdp)
    run = _run_relabelled(run_one, key, truth, learner, request)
    gains = {name: getattr(run.trace, name, None) for name in ("gain", "lower", "upper")}
    trace = run.trace and dataclasses.replace(run.trace, **restored(offset, gains))
    return dataclasses.replace(run, counts=shifted_counts(run.counts, offset), trace=trace)


def _run_relabelled(
    run_one: Callable[..., Run], key: Array, truth: GroundTruth, learner: Learner, request: Request
) -> Run:
    """Call `run_one` in a randomly renumbered MDP if the request asks for that, else as it is."""
    if not request.relabel:
        return run_one(key, truth, learner, request)
    forth = Relabelling.draw(random.child(key, RELABELLING), *truth.mdp.rewards.shape)
    run, back = run_one(key, relabelled(truth, forth), learner, request), forth.inverse()
    counts = observed(
        back.rename(back.pairs(run.counts.successors)),
        back.pairs(run.counts.transitions),
        back.pairs(run.counts.reward_sums),
        run.counts.reward_range,
        jax.tree.map(back.pairs, run.counts.reward_variances),
    )
    counts = dataclasses.replace(
        counts, mask=truth.mdp.available, state=jax.tree.map(back.rename, run.counts.state)
    )

    def restore(row: Trace) -> Trace:
        classes = partitions.renumber(back.pairs(row.classes), truth.mask)
        return dataclasses.replace(
            row,
            state=jnp.where(row.start < 0, -1, back.rename(row.state)),
            policy=back.policy(row.policy),
            classes=jnp.where(row.start < 0, -1, classes),
        )

    last: dict = {"trace": run.trace and jax.vmap(restore)(run.trace)}
    if run.policy is not None and run.classes is not None:
        last |= {
            "policy": back.policy(run.policy),
            "classes": partitions.renumber(back.pairs(run.classes), truth.mask),
        }
    return dataclasses.replace(run, counts=counts, **last)
