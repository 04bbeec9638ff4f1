"""Count tables: everything that has been observed of an MDP."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstruct._core import checks, materialize, rows
from jaxstruct._core.checks import InputError, floats, is_traced
from jaxstruct._core.limits import HORIZON
from jaxstruct._mdp import tables
from jaxstruct._mdp.tables import SparseRows, refuse_pairs


class Counts(SparseRows):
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

    transitions: Array
    reward_sums: Array
    reward_range: Array
    reward_variances: Array | None = None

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
        table, bounds = (
            tables.dense_table("transitions", transitions),
            tables.checked_range(reward_range),
        )
        if not is_traced(table):
            whole = np.isfinite(table) & (table >= 0) & (table == np.floor(table))
            refuse_pairs(~whole, table, "counts must be whole numbers from 0 up, not {}")
            checks.within_limit("the total count", int(table.sum(dtype=np.float64)), HORIZON)
        visits = table.astype(np.int32).sum(-1)
        sums = (
            visits * bounds[0]
            if reward_sums is None
            else checks.numbers("reward_sums", reward_sums)
        )
        checks.expect_shape("reward_sums", sums, table.shape[:2], "[S, A]")
        if not is_traced(table, sums, bounds):
            slack = 1e-5 * visits * abs(bounds).max()
            refuse_pairs(
                ~((sums >= visits * bounds[0] - slack) & (sums <= visits * bounds[1] + slack)),
                sums,
                f"the reward sum {{:.7g}} is impossible for its visits with rewards in "
                f"{bounds.tolist()}; pass totals, not means, and state reward_range",
            )
        columns, kept = (jnp.asarray(x, jnp.int32) for x in tables.sparsify(table, width))
        intact = (table >= 0).all() & (rows.total(kept) == visits).all()
        counts = observed(columns, kept, jnp.where(intact, floats(sums), jnp.nan), floats(bounds))
        variances = unit_variances(counts) * floats(bounds[1] - bounds[0]) ** 2
        return dataclasses.replace(counts, reward_variances=variances)


def seen_first(successors: Array, transitions: Array) -> tuple[Array, Array]:
    """Hide the successors that were not seen, and order the rest by count and number."""
    seen = jnp.where(transitions > 0, successors, 0)
    transitions, seen = materialize(rows.sort_descending(transitions, seen, seen))
    return seen, transitions


def observed(
    successors: Array,
    transitions: Array,
    reward_sums: Array,
    reward_range: Array,
    reward_variances: Array | None = None,
) -> Counts:
    """Build a count table whose rows say nothing about the true MDP."""
    seen, transitions = seen_first(successors, transitions)
    return Counts(
        successors=seen,
        transitions=transitions,
        reward_sums=reward_sums,
        reward_range=reward_range,
        reward_variances=reward_variances,
    )


def checked_counts(counts: Any) -> Counts:
    checks.expect_type("counts", counts, Counts, "Counts, as from Counts.from_arrays")
    if counts.successors.ndim != 3:
        raise InputError("counts holds the tables of several runs; use jax.vmap")
    return counts


def unit_means(counts: Counts) -> Array:
    """Return the mean rewards rescaled to [0, 1], and 0 for a pair that was never visited."""
    visits = counts.visits
    means = tables.to_unit(floats(counts.reward_sums) / jnp.maximum(visits, 1), counts.reward_range)
    return jnp.where(visits > 0, means, 0)


def unit_variances(counts: Counts) -> Array:
    """Return the rewards' variances on that scale, or the most possible if not recorded."""
    if counts.reward_variances is None:
        return unit_means(counts) * (1 - unit_means(counts))
    return counts.reward_variances / (counts.reward_range[1] - counts.reward_range[0]) ** 2


def frequencies(transitions: Array, visits: Array) -> Array:
    return floats(transitions) / floats(jnp.maximum(visits, 1))[..., None]
