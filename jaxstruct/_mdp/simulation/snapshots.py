"""Reads the run states that version 0.2 stored, which were flat lists of arrays."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import random
from jaxstruct._mdp.engine.results import Snapshot
from jaxstruct._mdp.engine.state import Progress
from jaxstruct._mdp.episode_rule import UNLIMITED
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.protocol import Briefing, Memory
from jaxstruct._mdp.simulation.observers import Rows


def stamp(key: Array, mdp: MDP) -> Array:
    """Return the coarse hash of the key and the MDP that a snapshot holds."""
    rewards = (mdp.rewards - mdp.reward_range[0]) / jnp.ptp(mdp.reward_range)
    fractions = mdp.probabilities, jnp.nan_to_num(rewards, neginf=-1)
    coarse = [(x * 1021).astype(jnp.int32) for x in fractions]
    numbers = jnp.concatenate([x.ravel() for x in (mdp.successors, *coarse)])
    return random.bits(key, numbers, jnp.arange(numbers.size))[0].sum(dtype=jnp.uint32)


def upgraded(old: Snapshot, form: Progress) -> Progress | None:
    """Return one run's snapshot with the structure of `form`, or None if it has too few arrays.

    The caller compares their shapes.
    """
    notes, zero = form.notes, jnp.int32(0)
    form = form._replace(memory=_with_zero_reward(form.memory, None))
    own = {name: notes.get(name) for name in ("misclustering", "coverage", "solving")}
    # The order in which the arrays were stored. Lookup tables of the policy came before them.
    if form.classes is None:
        layout = [form.trajectory, form.memory, form.policy, True, form.status, own["solving"]]
    else:
        layout = [form.memory, own["misclustering"], form.episodes, form.cap_hits, own["coverage"]]
        layout += [form.policy, form.classes, form.status, form.trajectory, own["solving"]]
    leaves, structure = jax.tree.flatten(layout)
    if len(old.arrays) < len(leaves):
        return None
    parts = jax.tree.unflatten(structure, old.arrays[-len(leaves) :])
    if form.classes is None:
        trajectory, memory, policy, _, status, own["solving"] = parts
        own |= {"misclustering": (jnp.zeros(()),) * 2, "coverage": jnp.full((), jnp.nan, float)}
        classes, episodes, cap_hits = None, zero, zero
    else:
        memory, own["misclustering"], episodes, cap_hits, own["coverage"] = parts[:5]
        policy, classes, status, trajectory, own["solving"] = parts[5:]

    counters, size = trajectory.counters, form.trajectory.counters.size
    if classes is None:  # a step learner never reads its budgets
        counters = jnp.pad(counters, (0, max(0, size - counters.size)))
    elif counters.size != size and policy.shape == classes.shape[:1]:
        # Only the pairs that the policy plays had budgets, and none counted those used up.
        states = len(classes)
        per_pair = jnp.where(
            policy[:, None] == jnp.arange(classes.shape[1]), counters[-states:, None], UNLIMITED
        )
        counters = jnp.concatenate([counters[:-states], per_pair.ravel(), zero[None]])
    own |= {"curves": Rows(zero, old.curves, {}), "trace": old.trace}
    notes = {name: own[name] for name in notes}
    trajectory = trajectory._replace(counters=counters)
    memory = _with_zero_reward(memory, jnp.zeros(()))
    return Progress(trajectory, policy, classes, memory, episodes, cap_hits, status, notes)


def _with_zero_reward(memory: Memory, value: Array | None) -> Memory:
    """Set that field of any `Briefing` in a memory. It was not stored, and so was never read."""

    def changed(node: Memory) -> Memory:
        return dataclasses.replace(node, zero_reward=value) if is_briefing(node) else node

    def is_briefing(node: Memory) -> bool:
        return isinstance(node, Briefing)

    return jax.tree.map(changed, memory, is_leaf=is_briefing)
