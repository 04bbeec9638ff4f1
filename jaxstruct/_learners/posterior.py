"""Posterior sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import checks, limits, random, rows, segments
from jaxstruct._core.fusion import stored
from jaxstruct._core.pytree import PyTree
from jaxstruct._learners.evi import FEW_SWEEPS
from jaxstruct._learners.grouping import Grouping, known_profiles
from jaxstruct._learners.planner import Memory, Planner, shared_fields
from jaxstruct._learners.protocol import Briefing, Learner
from jaxstruct._structure.pooling import Estimate

_BLOCK = 8  # classes drawn at once; their number is traced, and mostly far below S·A
_PRIOR = checks.Domain("prior", "between 1e-30 and 1e30", lambda x: (x >= 1e-30) & (x <= 1e30))


def psrl(
    *,
    prior: ArrayLike | None = None,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = FEW_SWEEPS,
) -> Learner:
    """PSRL (Osband, Russo and Van Roy, 2013): each episode solves one MDP from the posterior.

    Rows are drawn from Dirichlet(`prior` + counts), and mean rewards from Beta(1 + Σr, 1 + N − Σr).
    It is told nothing, and has no confidence set. The other arguments are those of `ucrl2_l`;
    a `growth` below 1 removes most of its heavy tail.

    Args:
        prior: The weight of each next state, by default 1 / S. Traced.
    """
    return _learner(Grouping(), prior, known_rewards, growth, max_sweeps)


def c_psrl_known(
    *,
    classes: Any = None,
    profiles: Any = None,
    prior: ArrayLike | None = None,
    known_rewards: bool = False,
    growth: ArrayLike = 1.0,
    max_sweeps: int = FEW_SWEEPS,
) -> Learner:
    """PSRL that draws once per class, from counts pooled as in `c_ucrl_known`."""
    return _learner(known_profiles(classes, profiles), prior, known_rewards, growth, max_sweeps)


def _learner(grouping: Grouping, prior: ArrayLike | None, *shared: Any) -> Learner:
    weight = None if prior is None else _PRIOR.scalar(prior)
    return Sampling(prior=weight, **shared_fields(grouping, *shared))


class Drawn(PyTree):
    """One MDP with dense rows."""

    probabilities: Array  # [S, A, S]
    rewards: Array

    def bellman(self) -> Callable[[Array], Array]:
        return lambda values: (
            self.rewards + jnp.matmul(self.probabilities, values, precision="highest")
        )


class _Pooled(Briefing):
    members: Array  # [S·A] by class, the flat index of one of its pairs
    entries: Array  # [S, A, S + 1] where its row and reward are among the classes' draws


class Sampling(Planner):
    prior: Array | None

    def check_size(self, n_states: int, n_actions: int) -> None:
        super().check_size(n_states, n_actions)
        entries = self.table_entries(n_states, n_actions) // 4
        checks.within_limit("S × A × S, the size of a drawn MDP,", entries, limits.ENTRIES)

    def table_entries(self, n_states: int, n_actions: int) -> int:
        return 4 * n_states**2 * n_actions

    def is_valid(self) -> ArrayLike:
        return jnp.logical_and(super().is_valid(), self.prior is None or _PRIOR.holds(self.prior))

    def init(self, key: Array, briefing: Briefing) -> Memory:
        briefing, values = super().init(key, briefing)
        if briefing.classes is None or briefing.profiles is None:
            return briefing, values
        labels = segments.renumber(briefing.classes)
        members = (
            jnp.zeros(labels.size, jnp.int32).at[labels].max(segments.singletons(labels.shape))
        )
        entries = labels[..., None] * (briefing.n_states + 1) + _all_ranks(key, briefing.profiles)
        return _Pooled(members=members, entries=entries, **vars(briefing)), values

    def model(self, key: Array, estimate: Estimate, briefing: Briefing, time: Array) -> Drawn:
        states, pairs = briefing.n_states, estimate.visits.size
        prior = 1 / states if self.prior is None else self.prior
        visits, rewards = checks.floats(estimate.visits).ravel(), estimate.rewards.ravel()

        def draw(chosen: Array, frequencies: Array) -> Array:
            """[pair, S + 1] a row and a mean reward for each chosen pair."""
            n, mean = visits[chosen, None], rewards[chosen, None]
            shapes = jnp.hstack([prior + n * frequencies, 1 + n * mean, 1 + n * (1 - mean)])
            positions = chosen[:, None] * (states + 2) + jnp.arange(states + 2, dtype=jnp.int32)
            logs = random.log_gamma(key, shapes, positions)
            reward = jax.nn.sigmoid(logs[:, -2:-1] - logs[:, -1:])
            return jnp.hstack([jax.nn.softmax(logs[:, :-2]), reward])

        if isinstance(briefing, _Pooled):
            by_rank, size = estimate.probabilities.reshape(pairs, -1), min(_BLOCK, pairs)

            def some_classes(block: Array, drawn: Array) -> Array:
                first = jnp.minimum(block * size, pairs - size)
                chosen = lax.dynamic_slice_in_dim(briefing.members, first, size)
                profiles = jnp.pad(by_rank[chosen], [(0, 0), (0, states - by_rank.shape[1])])
                return lax.dynamic_update_slice_in_dim(drawn, draw(chosen, profiles), first, 0)

            blocks, blank = -(-estimate.n_classes // size), jnp.zeros((pairs, states + 1))
            drawn = lax.fori_loop(jnp.int32(0), blocks, some_classes, blank)
            drawn = rows.take(drawn.ravel(), briefing.entries)
        else:
            seen = rows.densify(estimate.successors, estimate.probabilities, states)
            drawn = draw(segments.singletons((pairs,)), seen.reshape(pairs, states))
            drawn = drawn.reshape(states, -1, states + 1)
        paid = drawn[..., -1] if briefing.rewards is None else briefing.rewards
        return stored(Drawn(probabilities=drawn[..., :-1], rewards=paid))


def _all_ranks(key: Array, profiles: Array) -> Array:
    """[S, A, S + 1] each state's place in each profile, and S for the reward.

    The states that a profile does not list follow it in one random order, fixed for the run.
    """
    states, _, listed = profiles.shape
    order = jnp.argsort(random.bits(key, jnp.arange(states), 0)[0]).astype(jnp.int32)
    order = jnp.append(order, jnp.int32(states))
    place = jnp.broadcast_to(jnp.arange(1, listed + 1, dtype=jnp.int32), profiles.shape)
    own = rows.densify(profiles, place, states + 1)[..., order]
    ranks = jnp.where(own > 0, own, listed + jnp.cumsum(own == 0, -1, dtype=jnp.int32)) - 1
    return ranks[..., jnp.argsort(order)]
