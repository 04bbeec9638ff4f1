"""The average-reward problem to which every objective in a known MDP is reduced."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph


class Problem(NamedTuple):
    """Several MDPs of `size` states each, the members, as one MDP whose parts never meet.

    Only the probabilities of leaving a state are ever used. So a row that rounding left short of 1
    is harmless, and an exit probability of 10⁻⁹ keeps all its digits.
    """

    successors: np.ndarray  # [N, A, W]
    probabilities: np.ndarray  # [N, A, W]
    rewards: np.ndarray  # [N, A]
    size: int

    @staticmethod
    def of(successors: np.ndarray, probabilities: np.ndarray, rewards: np.ndarray) -> "Problem":
        """Join [member, S, A, ...] tables."""
        members, size, actions, width = successors.shape
        first = np.arange(members)[:, None, None, None] * size
        return Problem(
            (successors + first).reshape(-1, actions, width),
            probabilities.reshape(-1, actions, width).astype(float),
            rewards.reshape(-1, actions).astype(float),
            size,
        )

    def states_of(self, member: int) -> slice:
        return slice(member * self.size, (member + 1) * self.size)

    def member(self, member: int) -> "Problem":
        own = self.states_of(member)
        tables = self.successors[own] - own.start, self.probabilities[own], self.rewards[own]
        return Problem(*tables, self.size)

    def by_member(self, values: np.ndarray) -> np.ndarray:
        """Reshape [N, ...] values to [member, everything else]."""
        return values.reshape(len(self.rewards) // self.size, -1)

    def by_state(self, values: np.ndarray | np.generic) -> np.ndarray:
        """Repeat [member] values for each state."""
        return np.repeat(values, self.size)

    def following(self, policy: np.ndarray) -> "Problem":
        """Return the Markov chain of a policy, as a problem with one action."""
        chosen = np.arange(policy.size)[:, None], policy[:, None]
        tables = self.successors[chosen], self.probabilities[chosen], self.rewards[chosen]
        return Problem(*tables, self.size)

    def graph(self, weights: np.ndarray) -> sparse.csr_array:
        """Return [N, N] the sums of [N, A, W] weights over the possible moves to other states."""
        states = len(self.rewards)
        moves = (self.probabilities > 0) & (self.successors != np.arange(states)[:, None, None])
        ends = np.nonzero(moves)[0].astype(np.int32), self.successors[moves].astype(np.int32)
        return sparse.csr_array((weights[moves], ends), (states, states))

    def reachable_from(self, sources: np.ndarray, backwards: bool = False) -> np.ndarray:
        """Return [N] whether a state can be reached from the `sources`, or can reach them."""
        graph = self.graph(self.probabilities)
        graph = graph.T if backwards else graph
        return csgraph.dijkstra(graph, indices=sources, min_only=True, unweighted=True) < np.inf

    def ahead_of(self, sources: np.ndarray, policy: np.ndarray) -> np.ndarray:
        """Return [N] the states on the likeliest paths that a policy takes from the [N] sources."""
        chain = self.following(policy)
        stays = chain.successors == np.arange(policy.size)[:, None, None]
        moves = np.where(stays, 0, chain.probabilities)
        likeliest = np.where(moves == moves.max(-1, keepdims=True), moves, 0)
        return chain._replace(probabilities=likeliest).reachable_from(np.flatnonzero(sources))

    def heading_for(self, goals: np.ndarray, policy: np.ndarray) -> np.ndarray:
        """Change a policy so that every state that can reach the [N] goals heads for the nearest.

        A move of probability p counts as 1 / p steps. The goals keep their actions.
        """
        tries = 1 / self.probabilities
        graph = self.graph(self.probabilities).T.power(-1)
        distance = csgraph.dijkstra(graph, indices=np.flatnonzero(goals), min_only=True)
        nearer = distance[self.successors] < distance[:, None, None]
        steps = np.where(nearer, tries + distance[self.successors], np.inf).min(-1)
        return np.where(steps.min(-1) < np.inf, steps.argmin(-1), policy)


class Values(NamedTuple):
    """The gain and the bias of a policy, each as [parts, N] numbers that add up to it."""

    gain: np.ndarray
    bias: np.ndarray


def rises(parts: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """Return [N, A, W] each successor's value less the state's own, without adding up the parts."""
    return sum(
        (part[successors] - part[:, None, None] for part in parts[1:] if part.any()),
        parts[0][successors] - parts[0][:, None, None],
    )


def closed_classes(moves: sparse.csr_array) -> np.ndarray:
    """Return [N] the first state of each state's recurrent class, or −1 if it is transient."""
    _, component = csgraph.connected_components(moves, connection="strong")
    source, target = (component[end] for end in moves.nonzero())
    first = np.unique(component, return_index=True)[1]
    first[source[source != target]] = -1
    return first[component]
