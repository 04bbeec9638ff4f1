"""Asks a learner for its decisions, and checks them. Runs, teams and live agents all use this."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import PyTree, floats, random, static
from jaxstruct._core.checks import InputError, expect_shape
from jaxstruct._mdp.bellman import ConfidenceSet
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.episode_rule import Budget, unlimited
from jaxstruct._mdp.partitions import singletons
from jaxstruct._mdp.protocol import Learner, Memory, Plan, StepLearner

# The children of a run's key. Episode e plans with child e of child PLANNING.
STEPPING, PLANNING, BRIEFING, INIT, RELABELLING, DRAWING = range(6)
_SUM_TOLERANCE = 1e-4


class Decision(PyTree):
    """A `Plan` that has been checked, with its blanks filled in and its types fixed."""

    policy: Array
    budget: Budget
    gain: Array
    converged: Array
    confidence: ConfidenceSet | None
    is_playable: Array  # whether its labels are in range, and its actions available
    limits_pairs: bool = static(True)
    is_always_uniform: bool = static(False)  # it has neither a policy nor a budget


def decide(
    learner: Learner,
    key: Array,
    number: Array,
    memory: Memory,
    counts: Counts,
    episode_length: int | None,
) -> tuple[Decision, Memory]:
    """Plan episode `number`, counted from 0. `key` is child PLANNING of the run's key."""
    plan, memory = learner.plan(random.child(key, number), memory, counts)
    if not isinstance(plan, Plan) or not isinstance(plan.budget, Budget | None):
        raise InputError("a learner's plan() must return (Plan(policy=..., budget=...), memory)")
    shape, available = counts.reward_sums.shape, counts.available
    budget = plan.budget or Budget(
        classes=singletons(shape), per_class=unlimited((available.size,)), per_pair=unlimited(shape)
    )
    uniform = plan.policy is None
    policy = available / available.sum(-1, keepdims=True) if uniform else jnp.asarray(plan.policy)
    _check_form(policy, budget, shape, episode_length)
    is_random = jnp.issubdtype(policy.dtype, jnp.floating)
    decision = Decision(
        policy=floats(policy) if is_random else policy.astype(jnp.int32),
        budget=dataclasses.replace(budget, classes=jnp.asarray(budget.classes, jnp.int32)),
        gain=floats(plan.gain),
        converged=jnp.asarray(plan.converged, bool),
        confidence=plan.confidence,
        is_playable=_is_playable(policy, jnp.asarray(budget.classes), available),
        limits_pairs=budget.limits_pairs,
        is_always_uniform=uniform and plan.budget is None,
    )
    return decision, memory


def _check_form(policy: Array, budget: Budget, pairs: tuple[int, ...], length: int | None) -> None:
    is_random = jnp.issubdtype(policy.dtype, jnp.floating) and policy.ndim > 1
    shape, axes = (pairs, "S, A") if is_random else (pairs[:1], "S")
    if length is not None and policy.ndim > len(shape):
        shape, axes = (length, *shape), f"stage, {axes}"
    for name, given, own_shape, own_axes in (
        ("Plan.policy", policy, shape, f"[{axes}]"),
        ("Budget.classes", budget.classes, pairs, "[S, A]"),
        ("Budget.per_class", budget.per_class, (pairs[0] * pairs[1],), "[S·A]"),
        ("Budget.per_pair", budget.per_pair, pairs, "[S, A]"),
    ):
        table = jnp.asarray(given)
        expect_shape(name, table, own_shape, own_axes)
        if not (jnp.issubdtype(table.dtype, jnp.integer) or (given is policy and is_random)):
            raise InputError(f"{name} must hold integers, not {table.dtype}")


def _is_playable(policy: Array, classes: Array, available: Array) -> Array:
    known_class = (classes >= 0) & (classes < available.size)
    if jnp.issubdtype(policy.dtype, jnp.integer):
        playable = ((policy[..., None] == jnp.arange(available.shape[1])) & available).any(-1)
    else:
        playable = jnp.where(available, policy >= 0, policy == 0).all(-1)
        playable &= abs(policy.sum(-1) - 1) <= _SUM_TOLERANCE
    return (known_class | ~available).all() & playable.all()


def with_fixed_types(memory: Memory) -> Memory:
    """Turn the Python numbers in a memory into arrays whose types will not change."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), memory)


def act(learner: StepLearner, words: tuple[Array, Array], memory: Memory, state: Array) -> Array:
    """Ask for an action, with a key made of two random words."""
    action = learner.act(random.from_words(jnp.stack(words)), memory, state.astype(jnp.int32))
    if (
        isinstance(action, tuple)
        or jnp.shape(action)
        or not jnp.issubdtype(jnp.result_type(action), jnp.integer)
    ):
        raise InputError(
            f"{type(learner).__name__}.act must return one integer action, and no memory"
        )
    return jnp.asarray(action).astype(jnp.int32)


def observe(learner: StepLearner, memory: Memory, *step: Array) -> Memory:
    """Show a learner a step, and refuse a memory of another form than before."""
    after = learner.observe(memory, *step)
    forms = [
        jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", x)
        for x in (memory, after)
    ]
    if forms[0] != forms[1]:
        raise InputError(
            f"{type(learner).__name__}.observe must return a memory like that of init, {forms[0]}, "
            f"not {forms[1]}"
        )
    return after
