"""Count tables: everything that has been observed of an MDP."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core import limits, rows
from jaxstruct._core.checks import (
    InputError,
    expect_shape,
    floats,
    is_traced,
    numbers,
    within_limit,
)
from jaxstruct._core.fusion import stored
from jaxstruct._core.pytree import PyTree
from jaxstruct._mdp.tables import (
    checked_range,
    dense_table,
    refuse_pairs,
    sparsify,
    to_unit,
)


class Counts(PyTree):
    """Observed transitions and rewards, in sparse rows.

    A row lists the successors that were seen, most frequent first, and nothing else: neither its
    order nor its padding says anything about the true MDP.

    Attributes:
        successors: [S, A, W] next states; 0 in the padding.
        transitions: [S, A, W] int32 times each was seen; 0 in the padding.
        reward_sums: [S, A] total reward received, in the units of `reward_range`.
        reward_range: (low, high); always (0, 1) in the table that a learner sees.
        reward_variances: [S, A] of the rewards received. From totals alone, the most possible.
    """

    successors: Array
    transitions: Array
    reward_sums: Array
    reward_range: Array
    reward_variances: Array | None = None

    @property
    def n_states(self) -> int:
        return self.successors.shape[-3]

    @property
    def n_actions(self) -> int:
        return self.successors.shape[-2]

    @property
    def visits(self) -> Array:
        """N(s, a), of shape [S, A]."""
        return rows.total(self.transitions)

    def dense(self) -> Array:
        """The [S, A, S] transition counts."""
        return rows.densify(self.successors, self.transitions, self.n_states)

    @staticmethod
    def from_arrays(
        transitions: Any,
        reward_sums: Any = None,
        *,
        reward_range: Any = (0.0, 1.0),
        width: int | None = None,
    ) -> "Counts":
        """Build a table from [S, A, S] transition counts and [S, A] total rewards.

        Without `reward_sums`, all pairs have the same reward, so only transitions tell them apart.
        `width` is as in `MDP.from_arrays`.

        >>> Counts.from_arrays([[[3, 1]], [[0, 2]]]).visits.tolist()
        [[4], [2]]
        """
        table, bounds = dense_table("transitions", transitions), checked_range(reward_range)
        if not is_traced(table):
            whole = np.isfinite(table) & (table >= 0) & (table == np.floor(table))
            refuse_pairs(~whole, table, "counts must be whole numbers from 0 up, not {}")
            within_limit("the total count", int(table.sum(dtype=np.float64)), limits.HORIZON)
        visits = table.astype(np.int32).sum(-1)
        sums = visits * bounds[0] if reward_sums is None else numbers("reward_sums", reward_sums)
        expect_shape("reward_sums", sums, table.shape[:2], "[S, A]")
        if not is_traced(table, sums, bounds):
            slack = 1e-5 * visits * abs(bounds).max()
            refuse_pairs(
                ~((sums >= visits * bounds[0] - slack) & (sums <= visits * bounds[1] + slack)),
                sums,
                f"the reward sum {{:.7g}} is impossible for its visits with rewards in "
                f"{bounds.tolist()}; pass totals, not means, and state reward_range",
            )
        columns, kept = (jnp.asarray(x, jnp.int32) for x in sparsify(table, width))
        intact = (table >= 0).all() & (rows.total(kept) == visits).all()
        counts = observed(columns, kept, jnp.where(intact, floats(sums), jnp.nan), floats(bounds))
        variances = unit_variances(counts) * floats(bounds[1] - bounds[0]) ** 2
        return dataclasses.replace(counts, reward_variances=variances)


def observed(
    successors: Array,
    transitions: Array,
    reward_sums: Array,
    reward_range: Array,
    reward_variances: Array | None = None,
) -> Counts:
    """Hide unseen successors, and order the rest by count and then by number."""
    seen = jnp.where(transitions > 0, successors, 0)
    transitions, seen = stored(rows.sort_descending(transitions, seen, seen))
    return Counts(
        successors=seen,
        transitions=transitions,
        reward_sums=reward_sums,
        reward_range=reward_range,
        reward_variances=reward_variances,
    )


def one_table(counts: Any) -> Counts:
    if not isinstance(counts, Counts):
        raise InputError(
            f"counts must be Counts, not {type(counts).__name__}; use Counts.from_arrays"
        )
    if counts.successors.ndim != 3:
        raise InputError("counts holds the tables of several runs; use jax.vmap")
    return counts


def unit_means(counts: Counts) -> Array:
    """Mean rewards rescaled to [0, 1]; 0 for a pair never visited."""
    visits = counts.visits
    means = to_unit(floats(counts.reward_sums) / jnp.maximum(visits, 1), counts.reward_range)
    return means * (visits > 0)


def unit_variances(counts: Counts) -> Array:
    """The rewards' variances on that scale; if not recorded, the most that the means allow."""
    if counts.reward_variances is None:
        return unit_means(counts) * (1 - unit_means(counts))
    return counts.reward_variances / (counts.reward_range[1] - counts.reward_range[0]) ** 2


def frequencies(transitions: Array, visits: Array) -> Array:
    return floats(transitions) / floats(jnp.maximum(visits, 1))[..., None]
