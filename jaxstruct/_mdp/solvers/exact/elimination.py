"""Evaluates a Markov chain in decimal arithmetic, where double precision is not enough.

States are removed one at a time, as by Grassmann, Taksar and Heyman (1985). That subtracts no
probability from another, so a rare transition keeps its digits however slowly the chain mixes.
"""

import decimal
import heapq
from contextlib import AbstractContextManager
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from jaxstruct._mdp.solvers.exact.problem import Problem, Values

_SPARE_DIGITS, _MOST_DIGITS = 20, 600


class TooLarge(Exception):
    """The elimination would take more operations than it is allowed."""


def precision_for(problem: Problem) -> AbstractContextManager[decimal.Context]:
    """Return a context with enough digits for the slowest policy, up to a limit.

    No policy takes much longer to settle than the product, over the states, of one over their
    rarest transition's probability. An error in one step is multiplied by that time.
    """
    rarest = np.where(problem.probabilities > 0, problem.probabilities, 1).min((1, 2))
    sizes = np.log10(abs(problem.rewards[problem.rewards != 0]))
    digits = 2 * (_SPARE_DIGITS - np.log10(rarest).sum()) + (np.ptp(sizes) if sizes.size else 0)
    kept = min(int(digits) + 20, _MOST_DIGITS)
    return decimal.localcontext(decimal.Context(kept, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX))


def in_decimals(problem: Problem) -> Problem:
    convert = np.frompyfunc(Decimal, 1, 1)
    return problem._replace(
        probabilities=convert(problem.probabilities), rewards=convert(problem.rewards)
    )


class _Removed(NamedTuple):
    """A state's transitions when it was removed, between the states that were still there."""

    state: int
    exit: Decimal  # the probability of leaving it
    onward: dict[int, Decimal]
    inward: dict[int, Decimal]  # each divided by `exit`


class Elimination:
    """The equations of a chain of decimals. `budget` holds the operations left, and is reduced."""

    def __init__(self, chain: Problem, budget: list[int]) -> None:
        self.floor = Decimal(10) ** -(decimal.getcontext().prec // 2)
        self._rewards, states = chain.rewards[:, 0], range(len(chain.rewards))
        onward: list[dict[int, Decimal]] = [{} for _ in states]
        inward: list[set[int]] = [set() for _ in states]
        rows = zip(chain.successors[:, 0].tolist(), chain.probabilities[:, 0], strict=True)
        for state, (targets, chances) in enumerate(rows):
            for target, chance in zip(targets, chances, strict=True):
                if chance and target != state:
                    onward[state][target] = onward[state].get(target, 0) + chance
                    inward[target].add(state)

        def cost(state: int) -> int:
            return len(onward[state]) * len(inward[state])

        self._removed: list[_Removed] = []
        self._last: list[int] = []  # one state of each recurrent class
        queue = sorted((cost(state), state) for state in states)
        while queue:  # the cheapest first, which keeps the rows short
            known, state = heapq.heappop(queue)
            if cost(state) > known:
                heapq.heappush(queue, (cost(state), state))
                continue
            budget[0] -= cost(state) + 4
            if budget[0] < 0:
                raise TooLarge
            if not onward[state]:
                self._last.append(state)
                continue
            exit_ = sum(onward[state].values(), Decimal(0))
            shares = {source: onward[source].pop(state) / exit_ for source in inward[state]}
            for target, chance in onward[state].items():
                inward[target].remove(state)
                for source, share in shares.items():
                    if source != target:
                        onward[source][target] = onward[source].get(target, 0) + share * chance
                        inward[target].add(source)
            self._removed.append(_Removed(state, exit_, onward[state], shares))

    def _collected(self, amounts: np.ndarray) -> np.ndarray:
        """Add to each state what is earned in the states that were removed before it."""
        amounts = amounts.copy()
        for state, _, _, inward in self._removed:
            for source, share in inward.items():
                amounts[source] += share * amounts[state]
        return amounts

    def _spread(self, values: np.ndarray, collected: np.ndarray) -> np.ndarray:
        """Fill in the values of the removed states from those of the last ones."""
        for state, exit_, onward, _ in reversed(self._removed):
            base = values[next(iter(onward))]  # so that equal values give exactly that value
            ahead = sum(chance * (values[target] - base) for target, chance in onward.items())
            values[state] = base + (collected[state] + ahead) / exit_
        return values

    def values(self) -> Values:
        zeros = np.full(len(self._rewards), Decimal(0))
        gain = self._spread(self._collected(self._rewards) / self._collected(zeros + 1), zeros)
        bias = self._spread(zeros.copy(), self._collected(self._rewards - gain))
        return Values(gain[None], bias[None])

    def occupancy(self, starts: np.ndarray) -> np.ndarray:
        """Return [N] the long-run share of time in each state, from that start."""
        zeros = np.full(len(self._rewards), Decimal(0))
        mass, shares = zeros.copy(), zeros.copy()
        mass[starts] += 1
        for state, exit_, onward, _ in self._removed:
            for target, chance in onward.items():
                mass[target] += mass[state] * chance / exit_
        shares[self._last] = (mass / self._collected(zeros + 1))[self._last]
        for state, _, _, inward in reversed(self._removed):
            shares[state] += sum(shares[source] * share for source, share in inward.items())
        return shares.astype(float)
