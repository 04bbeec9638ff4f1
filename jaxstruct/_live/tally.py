"""A count table that grows in NumPy, one step at a time."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import floats
from jaxstruct._mdp import limits
from jaxstruct._mdp.counts import Counts, observed, unit_means, unit_variances

_FIRST_WIDTH = 4


class Tally:
    """Counts transitions in sparse rows, which widen as more successors are seen."""

    def __init__(self, tables: dict[str, np.ndarray]) -> None:
        self.tables = tables
        state, action, slot = np.nonzero(tables["transitions"])
        moves = zip(
            state.tolist(),
            action.tolist(),
            tables["successors"][state, action, slot].tolist(),
            strict=True,
        )
        self._slots = dict(zip(moves, slot.tolist(), strict=True))

    @staticmethod
    def of(counts: Counts | None, states: int, actions: int) -> "Tally":
        if counts is None:
            rows = jnp.zeros((states, actions, min(states, _FIRST_WIDTH)), jnp.int32)
            counts = observed(rows, rows, jnp.zeros((states, actions)), floats([0, 1]))
        n, mean, variance = (
            np.asarray(x, float)
            for x in (counts.visits, unit_means(counts), unit_variances(counts))
        )
        tables = {name: np.array(getattr(counts, name)) for name in ("successors", "transitions")}
        return Tally(tables | {"sums": n * mean, "squares": n * (variance + mean**2)})

    def add(self, state: int, action: int, reward: float, next_state: int) -> None:
        tables = self.tables
        if (slot := self._slots.get((state, action, next_state))) is None:
            slot = int(np.count_nonzero(tables["transitions"][state, action]))
            if slot == (shape := tables["transitions"].shape)[2]:
                more = min(slot, shape[0] - slot)
                limits.check_table(shape[0], shape[1], slot + more)
                for name in ("successors", "transitions"):
                    tables[name] = np.pad(tables[name], [(0, 0), (0, 0), (0, more)])
            self._slots[state, action, next_state] = slot
            tables["successors"][state, action, slot] = next_state
        tables["transitions"][state, action, slot] += 1
        tables["sums"][state, action] += reward
        tables["squares"][state, action] += reward * reward

    def arrays(self) -> tuple[np.ndarray, ...]:
        """Return copies of the successors and counts, and the rewards' sums and variances."""
        successors, transitions, sums, squares = (
            self.tables[x] for x in ("successors", "transitions", "sums", "squares")
        )
        n = np.maximum(transitions.sum(-1), 1)
        return (
            successors.copy(),
            transitions.copy(),
            sums.copy(),
            np.maximum(squares / n - (sums / n) ** 2, 0),
        )


def as_counts(arrays: Sequence[ArrayLike], mask: Array | None) -> Counts:
    successors, transitions, sums, variances = map(jnp.asarray, arrays)
    return dataclasses.replace(
        observed(successors, transitions, sums, floats([0, 1]), variances), mask=mask
    )
