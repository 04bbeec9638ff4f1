"""Evaluates a Markov chain by sparse linear algebra in double precision."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxstruct._core import Compensated
from jaxstruct._mdp.solvers.exact.optimality import RESOLUTION, Equations
from jaxstruct._mdp.solvers.exact.problem import Problem, Values, closed_classes, rises

FLOOR = 1e-24  # as in `Equations.of`
_REFINEMENTS = 12
_NARROW = 320  # the bandwidth up to which factoring is sure to be cheap; a large grid's is 316
_KRYLOV_STEPS = 2000


class Linear:
    """The equations of a chain, with each recurrent class's gain in place of its first bias."""

    floor = FLOOR

    def __init__(self, chain: Problem) -> None:
        self._chain, moves = chain, chain.graph(chain.probabilities)
        self._first = closed_classes(moves)
        states, self._recurrent = np.arange(self._first.size), self._first >= 0
        self.is_first = self._first == states
        # The slightly larger diagonal keeps rounding from making the matrix singular.
        outflow = sparse.diags_array(moves.sum(1) * (1 + 2.0**-50)) - moves
        members = states[self._recurrent], self._first[self._recurrent]
        gains = sparse.csr_array((np.ones(members[0].size), members), moves.shape)
        self._matrix = (outflow.multiply(~self.is_first) + gains).tocsc()
        self._iterates = chain.size > _NARROW and _bandwidth(moves) > _NARROW

    @functools.cached_property
    def _factors(self) -> Callable[..., np.ndarray]:
        try:
            return linalg.splu(self._matrix).solve
        except RuntimeError:  # singular after all; the values will fail their check
            return lambda right, _: np.nan * right

    def solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        """A widely connected chain would fill its factors, but mixes fast enough to iterate on."""
        if not right.any():
            return right
        if self._iterates:
            matrix, unit = self._matrix.T if transposed else self._matrix, abs(right).max()
            scaling = sparse.diags_array(1 / matrix.diagonal())
            options = {"rtol": 1e-10, "maxiter": _KRYLOV_STEPS // 20, "inner_m": 20}
            solution, failed = linalg.lgmres(matrix, right / unit, M=scaling, **options)
            if not failed:
                return unit * solution
            self._iterates = False
        return self._factors(right, "T" if transposed else "N")

    def values(self) -> Values:
        """Solve, and then solve for the error until the equations hold at every state's scale."""
        chain, recurrent = self._chain, self._recurrent
        gain, bias = np.zeros((2, 2, recurrent.size))

        def flow(parts: np.ndarray) -> np.ndarray:
            return (chain.probabilities * rises(parts, chain.successors)).sum((1, 2))

        for _ in range(_REFINEMENTS):
            paid = chain.rewards[:, 0] + flow(bias)
            change = self.solve(np.where(recurrent, paid - gain[0], 0))[self._first]
            own = _merge_near(chain, np.where(recurrent, gain[0] + change, np.nan))
            top, bottom = (
                chain.by_state(pick.reduce(chain.by_member(own), 1)) for pick in (np.fmax, np.fmin)
            )
            gain[0] = np.where(recurrent, own, np.where(top == bottom, top, gain[0]))
            gain[1] = np.where(top == bottom, 0, gain[1])
            drift = self.solve(np.where(recurrent, 0, flow(gain)))
            gain = _plus(gain, np.where(recurrent | (top == bottom), 0, drift))
            bias = _plus(bias, np.where(self.is_first, 0, self.solve(paid - gain[0])))
            if Equations.of(chain, Values(gain, bias), FLOOR).are_equalities(margin=256).all():
                break
        return Values(gain, bias)

    def occupancy(self, starts: np.ndarray) -> np.ndarray:
        """Return [N] the long-run share of time in each state, from one start in each member."""
        mass, recurrent = np.zeros(self._first.size), self._recurrent
        mass[starts] = 1
        stays = np.where(recurrent, 0, self.solve(np.where(recurrent, 0, mass), transposed=True))
        mass += stays @ self._chain.graph(self._chain.probabilities)
        by_class = np.bincount(self._first[recurrent], mass[recurrent], mass.size)
        return np.where(recurrent, self.solve(by_class, transposed=True), 0)


def _bandwidth(moves: sparse.csr_array) -> float:
    """Return the root mean square of how far back the rows reach, in a good order of the states.

    A hub, such as a restart, is ordered last, where it adds one to every row.
    """
    linked = (moves + moves.T + sparse.eye_array(moves.shape[0])).tocsr()
    ordinary = np.flatnonzero(np.diff(linked.indptr) <= _NARROW)
    hubs, linked = moves.shape[0] - ordinary.size, linked[ordinary][:, ordinary]
    if hubs > _NARROW:
        return hubs
    place = np.argsort(csgraph.reverse_cuthill_mckee(linked, symmetric_mode=True))
    reach = place - np.minimum.reduceat(place[linked.indices], linked.indptr[:-1])
    return hubs + float(np.sqrt(np.mean(np.square(reach, dtype=float))))


def _merge_near(chain: Problem, gains: np.ndarray) -> np.ndarray:
    """Make a member's gains equal where only rounding parts them, or actions would chase it."""
    table = chain.by_member(gains)
    order = np.argsort(table, axis=1)
    ordered = np.take_along_axis(table, order, 1)
    is_new = ~(np.diff(ordered, prepend=-np.inf) <= abs(ordered) / (1024 * RESOLUTION))
    leader = np.maximum.accumulate(np.where(is_new, np.arange(chain.size), 0), 1)
    merged = np.empty_like(table)
    np.put_along_axis(merged, order, np.take_along_axis(ordered, leader, 1), 1)
    return merged.ravel()


def _plus(parts: np.ndarray, change: np.ndarray) -> np.ndarray:
    return np.stack(Compensated(*parts).plus(change))  # type: ignore[arg-type]
