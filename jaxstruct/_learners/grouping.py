"""The ways in which a learner pools its samples, one per oracle level."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, random
from jaxstruct._core.pytree import PyTree, static
from jaxstruct._learners.protocol import Briefing
from jaxstruct._mdp.counts import Counts
from jaxstruct._structure import clustering
from jaxstruct._structure.pooling import Estimate, pool, ranked_states
from jaxstruct._structure.profiles import sort_profiles


class Grouping(PyTree):
    """The base class, which pools nothing.

    A subclass's field that is named in `needs` replaces what the oracle would say, unless None.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    estimated: ClassVar[bool] = False  # if so, episodes also end when one pair's count doubles

    def given(self) -> dict[str, Array]:
        return {name: own for name in self.needs if (own := getattr(self, name)) is not None}

    def check_size(self, n_states: int, n_actions: int) -> None:
        for name, table in self.given().items():
            shape = (n_states, n_actions, *table.shape[2:])
            checks.expect_shape(name, table, shape, "[S, A]" if len(shape) == 2 else "[S, A, k]")

    def table_entries(self, n_states: int, n_actions: int) -> int:
        return 0

    def is_valid(self) -> ArrayLike:
        return True

    def estimate(self, key: Array, counts: Counts, briefing: Briefing, delta: Any) -> Estimate:
        return pool(counts)


class KnownProfiles(Grouping):
    needs: ClassVar[tuple[str, ...]] = ("classes", "profiles")

    classes: Array | None
    profiles: Array | None

    def is_valid(self) -> ArrayLike:
        if self.profiles is None:
            return True
        ordered = jnp.sort(self.profiles)
        in_range = (ordered >= 0) & (ordered < len(ordered))
        return in_range.all() & (jnp.diff(ordered) > 0).all()

    def estimate(self, key: Array, counts: Counts, briefing: Briefing, delta: Any) -> Estimate:
        return pool(counts, briefing.classes, briefing.profiles)


class KnownClasses(Grouping):
    needs: ClassVar[tuple[str, ...]] = ("classes",)
    estimated: ClassVar[bool] = True

    classes: Array | None
    highest_index_first: bool = static(False)

    def estimate(self, key: Array, counts: Counts, briefing: Briefing, delta: Any) -> Estimate:
        profiles = sort_profiles(key, counts, highest_index_first=self.highest_index_first)
        return pool(counts, briefing.classes, profiles)


class LearnedClasses(Grouping):
    estimated: ClassVar[bool] = True
    scales: ClassVar[dict[str, str]] = {"alpha": "at_least_one"}

    alpha: Array
    rule: clustering.MergeRule = static(None)
    highest_index_first: bool = static(False)

    def check_size(self, n_states: int, n_actions: int) -> None:
        clustering.check_size(n_states, n_actions)

    def table_entries(self, n_states: int, n_actions: int) -> int:
        return (n_states * n_actions) ** 2

    def is_valid(self) -> ArrayLike:
        return checks.ALPHA.holds(self.alpha)

    def estimate(self, key: Array, counts: Counts, briefing: Briefing, delta: Any) -> Estimate:
        split = jnp.asarray(clustering.DEFAULT_SPLIT)
        keys = random.children(key, 2)
        classes, _ = clustering.cluster(keys[0], counts, delta, self.alpha, split, self.rule)
        profiles = sort_profiles(keys[1], counts, highest_index_first=self.highest_index_first)
        return pool(counts, classes, profiles)


def known_profiles(classes: Any, profiles: Any) -> Grouping:
    states = None if profiles is None else ranked_states(profiles)
    return KnownProfiles(classes=labels_of(classes), profiles=states)


def labels_of(classes: Any) -> Array | None:
    """Bring any labels, numbers or text, below S·A."""
    if classes is None:
        return None
    xp: Any = jnp if checks.is_traced(classes) else np
    labels = xp.asarray(classes)
    if labels.ndim != 2:
        raise checks.InputError(f"classes must have shape [S, A], not {list(labels.shape)}")
    if xp is np and (labels != labels).any():
        raise checks.InputError(f"classes{list(checks.first(labels != labels))} is NaN")
    return jnp.asarray(xp.searchsorted(xp.sort(labels.ravel()), labels), jnp.int32)
