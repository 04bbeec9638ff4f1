"""When an episode ends: the budgets that a plan sets, and the test that they are spent."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, rows
from jaxstruct._core.limits import HORIZON
from jaxstruct._mdp import partitions
from jaxstruct._mdp.counts import Counts, checked_counts

UNLIMITED = 2**31 - 1
GROWTH = checks.positive("growth")
Table = Array | np.ndarray


class Budget(PyTree):
    """The steps that an episode may take, by pair and by class. `doubling` builds the usual one.

    An episode ends before a step that would overspend its pair's or its class's budget. A budget
    below 1 counts as 1, so that every episode takes a step. Under a policy of probabilities, it
    ends before a step that could overspend one. In an episodic MDP, it ends at the first restart
    after one is used up.

    Attributes:
        classes: [S, A] integer labels below S·A.
        per_class: [S·A] integer steps allowed, by label.
        per_pair: [S, A] integer steps allowed.
    """

    classes: Array
    per_class: Array
    per_pair: Array

    @property
    def limits_pairs(self) -> bool:
        """False if `per_pair` is known to be unlimited, so that steps need not count it down."""
        return bool(checks.is_traced(self.per_pair) or np.asarray(self.per_pair).min() < UNLIMITED)


def could_overspend(
    policy: Table, state: Array | int, classes: Table, per_class: Table, per_pair: Table
) -> Table | np.bool_:
    """Return whether a step from `state` could overspend, if so many steps are left.

    This is the test of the inner loop of Algorithms 7 and 8 of Asadi (2022). `policy` is [S]
    actions or [S, A] probabilities, and the other tables are those of a `Budget`.
    """

    def read(table: Table, index: Table | int) -> Table:
        return (
            table[index] if isinstance(table, np.ndarray) else rows.take(table, jnp.asarray(index))
        )

    is_random, actions, played = policy.ndim == 2, classes.shape[1], read(policy, state)
    pairs = state * actions + (np.arange(actions, dtype=np.int32) if is_random else played)
    is_spent = read(per_pair.ravel(), pairs) <= 0
    is_spent |= read(per_class, read(classes.ravel(), pairs)) <= 0
    return (is_spent & (played > 0)).any() if is_random else is_spent


def unlimited(shape: tuple[int, ...]) -> Array:
    with jax.ensure_compile_time_eval():  # for `limits_pairs`
        return jax.device_put(np.full(shape, UNLIMITED, np.int32))


def doubling(
    counts: Counts,
    classes: ArrayLike | None = None,
    *,
    per_pair: bool = False,
    growth: ArrayLike = 1.0,
) -> Budget:
    r"""The episode rule of UCRL2 and C-UCRL: plan again once a class's count has doubled.

    A class $c$ that has $N(c)$ samples when the episode starts may take

    $$\max(1, \lfloor \text{growth} \cdot N(c) \rfloor)$$

    more. At a `growth` of 1 this is the rule of Algorithms 7 and 8 of Asadi (2022).

    Args:
        counts: The counts at the start of the episode.
        classes: [S, A] labels below S·A. By default each pair is its own class.
        per_pair: Apply the same rule to each pair's own count too.
        growth: The share by which a count may grow: 1 doubles it, and 0.25 multiplies it by 1.25.

    Returns:
        The budget for a `Plan`.
    """
    growth = GROWTH.scalar(growth)

    def allowed(count: Array) -> Array:
        scaled = jnp.minimum(growth * count, HORIZON).astype(jnp.int32)
        return jnp.maximum(jnp.where(growth == 1, count, scaled), 1)  # float32 would round a count

    visits = checked_counts(counts).visits
    if classes is None:
        labels, totals = partitions.singletons(visits.shape), visits.ravel()
    else:
        safe, valid = partitions.labels_in_range(classes, visits.shape, counts.mask)
        labels, totals = jnp.where(valid, safe, -1), partitions.by_label(visits, safe)
    own = allowed(visits) if per_pair else unlimited(visits.shape)
    return Budget(classes=labels, per_class=allowed(totals), per_pair=own)
