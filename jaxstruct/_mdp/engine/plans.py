"""Checks the plans that a learner returns."""

import jax.numpy as jnp
from jax import Array

from jaxstruct._core.checks import InputError, expect_shape
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.protocol import Budget, Plan

_SUM_TOLERANCE = 1e-4


def check_form(plan: Plan, states: int, actions: int, length: int | None) -> None:
    """Refuse a plan of the wrong types or shapes."""
    if not isinstance(plan, Plan) or not isinstance(plan.budget, Budget):
        raise InputError("a learner's plan() must return (Plan(policy=..., budget=...), memory)")
    policy, budget = plan.policy, plan.budget
    shape: tuple[int, ...]
    shape, axes = (states,), "S"
    if jnp.issubdtype(jnp.result_type(policy), jnp.floating) and jnp.ndim(policy) > 1:
        shape, axes = (states, actions), "S, A"
    if length is not None and jnp.ndim(policy) > len(shape):
        shape, axes = (length, *shape), f"stage, {axes}"
    for name, table, own_shape, own_axes in (
        ("Plan.policy", policy, shape, f"[{axes}]"),
        ("Budget.classes", budget.classes, (states, actions), "[S, A]"),
        ("Budget.per_class", budget.per_class, (states * actions,), "[S·A]"),
        ("Budget.per_pair", budget.per_pair, (states, actions), "[S, A]"),
    ):
        expect_shape(
            name, table if hasattr(table, "shape") else jnp.asarray(table), own_shape, own_axes
        )
        if not (
            jnp.issubdtype(jnp.result_type(table), jnp.integer) or (table is policy and "A" in axes)
        ):
            raise InputError(f"{name} must hold integers, not {jnp.result_type(table)}")


def is_playable(plan: Plan, counts: Counts) -> Array:
    """Return whether a plan's labels are in range, and its policy is one of available actions."""
    policy, classes = jnp.asarray(plan.policy), plan.budget.classes
    known_class = (classes >= 0) & (classes < counts.reward_sums.size)
    if jnp.issubdtype(policy.dtype, jnp.integer):
        playable = ((policy[..., None] == jnp.arange(counts.n_actions)) & counts.available).any(-1)
    else:
        playable = jnp.where(counts.available, policy >= 0, policy == 0).all(-1)
        playable &= abs(policy.sum(-1) - 1) <= _SUM_TOLERANCE
    return (known_class | ~counts.available).all() & playable.all()


def policy_of(plan: Plan, counts: Counts, acts_at_random: bool) -> Array:
    """Return the plan's policy, as probabilities for a learner that acts at random."""
    if acts_at_random:
        return counts.available / counts.available.sum(-1, keepdims=True)
    return jnp.asarray(plan.policy)
