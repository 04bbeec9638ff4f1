"""Runs in a renumbered copy of the MDP, reported in the original numbering."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import random
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import observed
from jaxstruct._mdp.engine.results import Run, Trace
from jaxstruct._mdp.engine.run import RELABELLING, Request
from jaxstruct._mdp.engine.truth import GroundTruth
from jaxstruct._mdp.protocol import Learner
from jaxstruct._mdp.relabel import Relabelling


def run_relabelled(
    run_one: Callable[..., Run], key: Array, truth: GroundTruth, learner: Learner, request: Request
) -> Run:
    """Call `run_one` in a randomly renumbered MDP if the request asks for that, else as it is."""
    if not request.relabel:
        return run_one(key, truth, learner, request)
    forth = Relabelling.draw(random.child(key, RELABELLING), *truth.gaps.shape)
    classes = None if truth.classes is None else partitions.renumber(forth.pairs(truth.classes))
    mdp, gaps = forth.mdp(truth.mdp), forth.pairs(truth.gaps)
    truth = dataclasses.replace(truth, mdp=mdp, gaps=gaps, classes=classes)
    run, back = run_one(key, truth, learner, request), forth.inverse()
    counts = observed(
        back.rename(back.pairs(run.counts.successors)),
        back.pairs(run.counts.transitions),
        back.pairs(run.counts.reward_sums),
        run.counts.reward_range,
        jax.tree.map(back.pairs, run.counts.reward_variances),
    )

    def restore(row: Trace) -> Trace:
        classes = partitions.renumber(back.pairs(row.classes))
        return dataclasses.replace(
            row,
            state=jnp.where(row.start < 0, -1, back.rename(row.state)),
            policy=jnp.where(row.policy < 0, -1, back.policy(row.policy)),
            classes=jnp.where(row.start < 0, -1, classes),
        )

    return dataclasses.replace(run, counts=counts, trace=run.trace and jax.vmap(restore)(run.trace))
