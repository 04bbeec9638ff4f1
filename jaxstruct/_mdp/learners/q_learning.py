"""Model-free learners, which update a table of action values at every step."""

import functools
import itertools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import checks, floats, random, rows
from jaxstruct._core.calls import constructs
from jaxstruct._mdp.protocol import Briefing, StepLearner

_DISCOUNT = checks.Domain("discount", "at least 0 and below 1", lambda x: (x >= 0) & (x < 1))
_BONUS, _EXPLORATION = checks.non_negative("bonus"), checks.in_unit_interval("exploration")
_DECAY = checks.in_unit_interval("decay")


def pick(allowed: Array, word: Array) -> Array:
    """Return a uniform choice among the [A] allowed actions, from a random word."""
    if len(allowed) > rows.NARROW:
        counted = jnp.cumsum(allowed, dtype=jnp.uint32)
        return (counted <= lax.rem(word, jnp.maximum(counted[-1], 1))).sum(dtype=jnp.int32)
    ranks = list(itertools.accumulate(jnp.unstack(allowed.astype(jnp.uint32))))
    chosen = (word >> 8) * ranks[-1] >> 24
    return sum(((rank <= chosen).astype(jnp.int32) for rank in ranks[:-1]), jnp.int32(0))


class _Tabular(StepLearner):
    """Keeps one [S, A, field] table, since XLA would copy several that are updated from each other.

    Its first field is the value to act on, which is −∞ for an unavailable action. Its last counts
    the visits in its bits, since a float32 would stop counting at 2²⁴.
    """

    discount: Array


def _table(briefing: Briefing, *fields: ArrayLike) -> Array:
    available = jnp.asarray(briefing.available)
    none = jnp.full(
        available.shape, jnp.finfo(jnp.result_type(float)).tiny
    )  # smaller floats may be flushed to 0
    return floats(jnp.dstack([*(jnp.where(available, x, -jnp.inf) for x in fields), none]))


def _largest(values: Array) -> Array:
    """A maximum that need not pass NaN on is one instruction, and each step waits for two."""
    if len(values) > rows.NARROW:
        return values.max()
    return functools.reduce(lambda x, y: jnp.where(x > y, x, y), jnp.unstack(values))


def _values(table: Array, state: Array) -> Array:
    return lax.dynamic_index_in_dim(table, state, keepdims=False, allow_negative_indices=False)[
        :, 0
    ]


def _updated(
    table: Array, state: Array, action: Array, update: Callable[..., list[Array]]
) -> Array:
    """Replace a pair's fields by `update(n, *fields)`, where this is its nth visit."""
    corner, integer = (state, action, 0 * state), jnp.dtype(f"int{table.dtype.itemsize * 8}")
    *fields, bits = lax.dynamic_slice(
        table, corner, (1, 1, table.shape[2]), allow_negative_indices=False
    )[0, 0]
    bits = lax.bitcast_convert_type(bits, integer) + 1
    n = floats(bits - (1 << jnp.finfo(table.dtype).nmant))
    entry = jnp.stack([*update(n, *fields), lax.bitcast_convert_type(bits, table.dtype)])
    return lax.dynamic_update_slice(table, entry[None, None], corner, allow_negative_indices=False)


class OptimisticQ(_Tabular):
    scales: ClassVar[dict[str, str]] = {"discount": "probability", "bonus": "non_negative"}

    bonus: Array

    def is_valid(self) -> ArrayLike:
        return _DISCOUNT.holds(self.discount) & _BONUS.holds(self.bonus)

    def init(self, key: Array, briefing: Briefing) -> Array:
        return _table(briefing, *[1 / (1 - self.discount)] * 2)  # the least Q so far, and Q

    def act(self, key: Array, memory: Array, state: Array) -> Array:
        values = _values(memory, state)
        return pick(values == _largest(values), jax.random.key_data(key)[0])

    def observe(
        self, memory: Array, state: Array, action: Array, reward: Array, next_state: Array
    ) -> Array:
        horizon, ahead = 1 / (1 - self.discount), _largest(_values(memory, next_state))

        def update(n: Array, least: Array, value: Array) -> list[Array]:
            target = reward + self.bonus * jnp.sqrt(horizon / n) + self.discount * ahead
            value += (horizon + 1) / (horizon + n) * (target - value)
            return [jnp.where(value < least, value, least), value]

        return _updated(memory, state, action, update)


class QLearning(_Tabular):
    scales: ClassVar[dict[str, str]] = dict.fromkeys(
        ("discount", "exploration", "decay"), "probability"
    )

    exploration: Array
    decay: Array

    def is_valid(self) -> ArrayLike:
        return (
            _DISCOUNT.holds(self.discount)
            & _EXPLORATION.holds(self.exploration)
            & _DECAY.holds(self.decay)
        )

    def init(self, key: Array, briefing: Briefing) -> Array:
        return _table(briefing, briefing.zero_reward / (1 - self.discount))

    def act(self, key: Array, memory: Array, state: Array) -> Array:
        values, (first, second) = _values(memory, state), jax.random.key_data(key)
        explores = random.uniform(second) < self.exploration
        return pick(jnp.where(explores, values > -jnp.inf, values == _largest(values)), first)

    def observe(
        self, memory: Array, state: Array, action: Array, reward: Array, next_state: Array
    ) -> Array:
        target = reward + self.discount * _largest(_values(memory, next_state))
        return _updated(
            memory,
            state,
            action,
            lambda n, value: [value + jnp.exp(-self.decay * jnp.log(n)) * (target - value)],
        )


@constructs(OptimisticQ)
def optimistic_q(discount: ArrayLike = 0.99, *, bonus: ArrayLike = 1.0) -> StepLearner:
    r"""Optimistic Q-learning (Wei, Jafarnia-Jahromi, Luo, Sharma and Jain, 2020).

    With $H = 1 / (1 - \gamma)$, every $Q$ starts at $H$. A pair's $n$th visit makes the update

    $$Q \leftarrow Q + \frac{H + 1}{H + n}
    \Big( r + \gamma V(s') + c \sqrt{\frac{H}{n}} - Q \Big).$$

    The learner plays the action whose least $Q$ so far is highest, and $V$ is that value.

    Args:
        discount: γ, at least 0 and below 1.
        bonus: The factor $c$ on the bonus.

    Returns:
        A step learner that is told nothing, and keeps no model.
    """
    return OptimisticQ(discount=_DISCOUNT.scalar(discount), bonus=_BONUS.scalar(bonus))


@constructs(QLearning)
def q_learning(
    discount: ArrayLike = 0.99, *, exploration: ArrayLike = 0.1, decay: ArrayLike = 0.6
) -> StepLearner:
    r"""Q-learning (Watkins and Dayan, 1992), with ε-greedy exploration.

    A pair's $n$th visit makes the update

    $$Q \leftarrow Q + n^{-\omega} \big( r + \gamma \max_a Q(s', a) - Q \big).$$

    The values start from 0 in the MDP's own units. If `reward_range` does not hold 0, they start
    from the nearer end of their range.

    Args:
        discount: γ, at least 0 and below 1.
        exploration: ε, the probability of a uniformly random action.
        decay: The power ω in the step size, from 0 to 1.

    Returns:
        A step learner that is told nothing, and keeps no model.
    """
    return QLearning(
        discount=_DISCOUNT.scalar(discount),
        exploration=_EXPLORATION.scalar(exploration),
        decay=_DECAY.scalar(decay),
    )
