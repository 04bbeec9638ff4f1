"""Estimates pooled over classes."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, rows, static
from jaxstruct._mdp import limits, partitions
from jaxstruct._mdp.counts import Counts, checked_counts, frequencies, unit_means, unit_variances
from jaxstruct._mdp.structure.profiles import BOTH, Profiles, checked_by
from jaxstruct._mdp.tables import refuse_pairs


class Estimate(PyTree):
    """The estimate of each pair's transitions and reward from the samples of its whole class.

    Attributes:
        successors: [S, A, W] the states that the pooled probabilities belong to.
        probabilities: [S, A, W]; all 0 in a class with no sample.
        rewards: [S, A] pooled mean rewards, rescaled to [0, 1].
        reward_variances: [S, A] the variance of the pooled rewards, on that scale.
        visits: [S, A] the number of samples in the pair's class.
        own_visits: [S, A] the pair's own share of them.
        classes: [S, A] labels.
        n_classes: The number of classes, visited or not.
        mask: [S, A] the available actions, or None if all are. The others are pooled with none.
        state: That of the counts.
        prior_reward: The mean of the prior on rewards, if the objective sets one; otherwise it is
            ½.
        by: "transitions" if the rewards and their variances are each pair's own. Static.
        is_borrowed: None if the members of a class have one estimate. If each has borrowed counts
            for one of its own, [S, A, W] the successors that only others' samples suggest.
    """

    successors: Array
    probabilities: Array
    rewards: Array
    reward_variances: Array
    visits: Array
    own_visits: Array
    classes: Array
    n_classes: Array
    mask: Array | None = None
    state: Array | None = None
    prior_reward: Array | None = None
    by: str = static(BOTH)
    is_borrowed: Array | None = None

    @property
    def reward_visits(self) -> Array:
        """[S, A] the number of samples behind each of the `rewards`."""
        return self.visits if self.by == BOTH else self.own_visits

    @property
    def n_rewards(self) -> Array:
        """The number of mean rewards that are estimated: one for each class, or for each pair."""
        return self.n_classes if self.by == BOTH else _n_pairs(self.visits, self.mask)


def _n_pairs(visits: Array, mask: Array | None) -> Array:
    return jnp.int32(visits.size if mask is None else mask.sum())


def pool(
    counts: Counts,
    classes: ArrayLike | None = None,
    profiles: Profiles | ArrayLike | None = None,
    *,
    by: str = BOTH,
) -> Estimate:
    r"""Add up each class's counts rank by rank, and hand the result back to its members.

    Let $\sigma_{s,a}(k)$ be the state at rank $k$ of a pair's profile. A class $c$ with $N(c)$
    samples gives that rank the probability

    $$\hat p(k \mid c) = \frac{1}{N(c)} \sum_{(s, a) \in c} N(s, a, \sigma_{s,a}(k)).$$

    With the true profiles this is (3.5) of Asadi (2022), and with `sort_profiles(key, counts)` it
    is (3.8). Its reward is the mean of all its members' samples.

    Args:
        counts: The samples.
        classes: [S, A] labels below S·A. With neither classes nor profiles, each pair keeps its own
            samples.
        profiles: A result of `sort_profiles`, or [S, A, k] distinct states by rank. Samples of a
            state that is not listed leave that class's probabilities short of 1.
        by: "transitions" leaves each pair its own rewards.

    Returns:
        Each pair's estimate, for `confidence_set` or `L1Set.around`.
    """
    counts, by = checked_counts(counts), checked_by(by)
    visits, rewards, variances = counts.visits, unit_means(counts), unit_variances(counts)
    if (classes is None) != (profiles is None):
        raise checks.InputError("pool needs both classes and profiles, or neither")
    if classes is None or profiles is None:
        return Estimate(
            successors=counts.successors,
            probabilities=frequencies(counts.transitions, visits),
            rewards=rewards,
            reward_variances=variances,
            visits=visits,
            own_visits=visits,
            classes=partitions.singletons(visits.shape),
            n_classes=_n_pairs(visits, counts.mask),
            mask=counts.mask,
            state=counts.state,
        )
    labels, valid = partitions.labels_in_range(classes, visits.shape, counts.mask)
    states = ranked_states(profiles)
    checks.expect_shape("profiles", states, (*visits.shape, states.shape[-1]), "[S, A, k]")
    ranked = rows.lookup(counts.successors, counts.transitions, states)
    sums = partitions.by_label(
        jnp.dstack([ranked, visits, counts.available.astype(visits.dtype)]), labels
    )
    pooled = rows.take(sums, labels)
    class_visits = pooled[..., -2]
    if by == BOTH:
        means = partitions.class_mean(rewards, visits, class_visits, labels)
        scatter = variances + (rewards - means) ** 2
        rewards, variances = means, partitions.class_mean(scatter, visits, class_visits, labels)
    return Estimate(
        successors=states,
        probabilities=jnp.where(valid, frequencies(pooled[..., :-2], class_visits), jnp.nan),
        rewards=rewards,
        reward_variances=variances,
        visits=class_visits,
        own_visits=visits,
        classes=labels,
        n_classes=(sums[:, -1] > 0).sum(dtype=jnp.int32),
        mask=counts.mask,
        state=counts.state,
        by=by,
    )


def ranked_states(profiles: Profiles | ArrayLike) -> Array:
    """Check a profile mapping, and return it as [S, A, k] states."""
    states = checks.numbers(
        "profiles", profiles.states if isinstance(profiles, Profiles) else profiles
    )
    checks.expect_shape("profiles", states, (None, None, None), "[S, A, k]")
    limits.check_table(*states.shape)
    checked = checks.indices("profiles", states, states.shape[0])
    if not checks.is_traced(states):
        ordered = np.sort(states)
        refuse_pairs(
            ordered[..., 1:] == ordered[..., :-1], ordered, "the profile lists state {} twice"
        )
    return checked
