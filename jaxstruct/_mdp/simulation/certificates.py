"""Policy certificates: bounds on the gain of a plan that its confidence set proves."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import InputError, PyTree
from jaxstruct._mdp.bellman import Bellman, Model, restricted, with_rewards
from jaxstruct._mdp.engine.decisions import Decision
from jaxstruct._mdp.solvers.evi import FEW_SWEEPS, evi

_STEP = 0.75  # below 1, so that periodic chains settle


class _Adversary(PyTree):
    """The problem of finding the MDP in which a policy earns least: one action, paid its losses."""

    moves: Model  # the set, with rewards of 0
    losses: Array
    policy: Array

    def bellman(self) -> Bellman:
        ahead = self.moves.bellman()

        def backup(values: Array) -> Array:
            q = self.losses + _STEP * ahead(values) + (1 - _STEP) * values[:, None]
            return jnp.take_along_axis(q, self.policy[:, None], axis=1)

        return backup


def certify(plan: Decision, mask: Array | None, tolerance: Array) -> tuple[Array, Array]:
    """Return a lower bound on the policy's gain and an upper bound on the best, over the set."""
    confidence = plan.confidence
    if not (confidence and hasattr(confidence, "rewards") and hasattr(confidence, "reward_radius")):
        raise InputError(
            "certificates=True needs an optimistic learner, whose confidence set has the fields "
            "rewards and reward_radius"
        )
    if hasattr(confidence, "without_shortcuts"):  # a set may plan with a nearly optimistic maximum
        confidence = confidence.without_shortcuts()

    def gain_at_most(problem: Model) -> Array:
        """Bound the gain by the largest update of the values, converged or not."""
        start, key = jnp.zeros(plan.policy.size), jax.random.key(0)
        values = evi(key, problem, start, tolerance=tolerance, max_sweeps=FEW_SWEEPS).values
        return jnp.minimum((problem.bellman()(values) - values[:, None]).max(), 1)

    least = jnp.maximum(confidence.rewards - confidence.reward_radius, 0)
    moves = with_rewards(confidence, jnp.zeros_like(least))
    adversary = _Adversary(moves=moves, losses=1 - least, policy=plan.policy)
    return 1 - gain_at_most(adversary), gain_at_most(restricted(confidence, mask))
