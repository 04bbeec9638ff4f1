"""Renumbering of states and actions."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxstruct._core import PyTree, random
from jaxstruct._mdp.model import MDP, centred, checked_mdp, coordinates_of, offset_of, shifted


class Relabelling(PyTree):
    """New state i is old state `states[i]`; its new action j is its old `actions[i, j]`."""

    states: Array
    actions: Array

    @staticmethod
    def draw(key: Array, n_states: int, n_actions: int) -> "Relabelling":
        noise = random.table_bits(key, (n_states, 1 + n_actions))
        return Relabelling(states=_argsort(noise[:, 0]), actions=_argsort(noise[:, 1:]))

    def inverse(self) -> "Relabelling":
        states = _argsort(self.states)
        return Relabelling(states=states, actions=_argsort(self.actions)[states])

    def pairs(self, table: Array) -> Array:
        """Reorder an [S, A, ...] table."""
        return table[self.states[:, None], self.actions]

    def rename(self, states: Array) -> Array:
        """The new numbers of old states."""
        return _argsort(self.states)[states]

    def stages(self, table: Array) -> Array:
        """Reorder a [..., S, A] table."""
        return table[..., self.states[:, None], self.actions]

    def policy(self, policy: Array) -> Array:
        """Convert [..., S] actions, or [..., S, A] probabilities. An action of −1 stays."""
        if jnp.issubdtype(policy.dtype, jnp.floating):
            return self.stages(policy)
        own = policy[..., self.states]
        return jnp.where(own < 0, -1, _argsort(self.actions)[jnp.arange(self.states.size), own])

    def _with_one_more_state(self) -> "Relabelling":
        size, last = self.states.size, jnp.arange(self.actions.shape[1], dtype=jnp.int32)
        return Relabelling(
            states=jnp.append(self.states, jnp.int32(size)),
            actions=jnp.vstack([self.actions, last]),
        )

    def mdp(self, mdp: MDP) -> MDP:
        mdp, offset = centred(mdp), offset_of(mdp)
        renumbered = dataclasses.replace(
            mdp,
            successors=self.rename(self.pairs(mdp.successors)),
            probabilities=self.pairs(mdp.probabilities),
            rewards=self.pairs(mdp.rewards),
            start=self.rename(mdp.start),
            transition_rewards=jax.tree.map(self.pairs, mdp.transition_rewards),
            initial=None if mdp.initial is None else mdp.initial[self.states],
            coordinates=coordinates_of(mdp)[self.states],
            with_endings=mdp.with_endings and self._with_one_more_state().mdp(mdp.with_endings),
        )
        return shifted(renumbered, offset)


def _argsort(x: Array) -> Array:
    return jnp.argsort(x).astype(jnp.int32)


def relabel(key: Array, mdp: MDP) -> MDP:
    """The same MDP with its states, and each state's actions, numbered at random.

    Use it to check that a learner gains nothing from the numbering.

    Args:
        key: Decides the new numbers.
        mdp: The MDP to renumber.

    Returns:
        An MDP in which each state keeps its coordinates. If it had none, its old number becomes its
        coordinate.
    """
    return _relabel(random.as_key(key), checked_mdp(mdp))


@jax.jit
def _relabel(key: Array, mdp: MDP) -> MDP:
    return Relabelling.draw(key, mdp.n_states, mdp.n_actions).mdp(mdp)
