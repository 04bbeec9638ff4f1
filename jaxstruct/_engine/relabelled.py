"""Runs in a renumbered copy of the MDP, reported in the original numbering."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import random, segments
from jaxstruct._engine.results import Run, Trace
from jaxstruct._engine.run import RELABELLING, Request
from jaxstruct._engine.truth import Truth
from jaxstruct._learners.protocol import Learner
from jaxstruct._mdp.counts import observed
from jaxstruct._mdp.relabel import Relabelling


@functools.cache
def relabelled(run_one: Callable[..., Run]) -> Callable[..., Run]:
    return functools.partial(_run_relabelled, run_one)


def _run_relabelled(
    run_one: Callable[..., Run], key: Array, truth: Truth, learner: Learner, request: Request
) -> Run:
    forth = Relabelling.draw(random.child(key, RELABELLING), *truth.gaps.shape)
    truth = dataclasses.replace(
        truth,
        mdp=forth.mdp(truth.mdp),
        gaps=forth.pairs(truth.gaps),
        classes=None if truth.classes is None else segments.renumber(forth.pairs(truth.classes)),
    )
    run, back = run_one(key, truth, learner, request), forth.inverse()
    counts = observed(
        back.rename(back.pairs(run.counts.successors)),
        back.pairs(run.counts.transitions),
        back.pairs(run.counts.reward_sums),
        run.counts.reward_range,
        jax.tree.map(back.pairs, run.counts.reward_variances),
    )

    def restore(row: Trace) -> Trace:
        classes = segments.renumber(back.pairs(row.classes))
        return dataclasses.replace(
            row,
            state=jnp.where(row.start < 0, -1, back.rename(row.state)),
            policy=jnp.where(row.policy < 0, -1, back.policy(row.policy)),
            classes=jnp.where(row.start < 0, -1, classes),
        )

    return dataclasses.replace(run, counts=counts, trace=run.trace and jax.vmap(restore)(run.trace))
