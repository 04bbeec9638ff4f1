"""Groupings, which decide whose samples a learner pools. There is one for each oracle level."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree, checks, random, static
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.protocol import Briefing
from jaxstruct._mdp.structure import clustering
from jaxstruct._mdp.structure.pooling import Estimate, pool, ranked_states
from jaxstruct._mdp.structure.profiles import sort_profiles


class Grouping(PyTree):
    """The base class of groupings, which pool a `Planner`'s counts before each episode.

    Like a `Learner`, a subclass is a frozen dataclass with traced fields, and has `told` and
    `is_valid`. An episode ends when the count of a class has grown enough. Unless the class
    attribute `per_pair` is False, it also ends when the count of one pair has.
    """

    per_pair: ClassVar[bool] = True

    def told(self) -> tuple[str, ...]:
        return ()

    def is_valid(self) -> ArrayLike:
        return True

    def init(self, key: Array, briefing: Briefing) -> Any:
        """Return the memory for the first episode: a pytree of fixed shapes and dtypes."""
        return None

    def estimate(self, key: Array, memory: Any, counts: Counts, delta: Any) -> tuple[Estimate, Any]:
        """Return the result of `pool` and the new memory. `delta` is the learner's, or 0.05."""
        raise NotImplementedError(f"{type(self).__name__} must define estimate")

    def _check_size(self, n_states: int, n_actions: int) -> None:
        """As for a `Learner`."""


class NoPooling(Grouping):
    per_pair: ClassVar[bool] = False  # each pair is a class already

    def estimate(self, key: Array, memory: Any, counts: Counts, delta: Any) -> tuple[Estimate, Any]:
        return pool(counts), memory


class _Told(Grouping):
    """Each field named in `tables` is the user's own table, or None to ask for the true one."""

    tables: ClassVar[dict[str, str]]  # by name, the axes

    def _given(self) -> dict[str, Any]:
        return {name: own for name in self.tables if (own := getattr(self, name)) is not None}

    def told(self) -> tuple[str, ...]:
        return tuple(name for name in self.tables if name not in self._given())

    def init(self, key: Array, briefing: Briefing) -> Briefing:
        return dataclasses.replace(briefing, **self._given())

    def _check_size(self, n_states: int, n_actions: int) -> None:
        for name, table in self._given().items():
            shape = (n_states, n_actions, *table.shape[2:])
            checks.expect_shape(name, table, shape, self.tables[name])


class KnownProfiles(_Told):
    tables: ClassVar[dict[str, str]] = {"classes": "[S, A]", "profiles": "[S, A, k]"}
    per_pair: ClassVar[bool] = False

    classes: Array | None
    profiles: Array | None

    def is_valid(self) -> ArrayLike:
        if self.profiles is None:
            return True
        ordered = jnp.sort(self.profiles)
        in_range = (ordered >= 0) & (ordered < len(ordered))
        return in_range.all() & (jnp.diff(ordered) > 0).all()

    def estimate(self, key: Array, memory: Any, counts: Counts, delta: Any) -> tuple[Estimate, Any]:
        return pool(counts, memory.classes, memory.profiles), memory


class KnownClasses(_Told):
    tables: ClassVar[dict[str, str]] = {"classes": "[S, A]"}

    classes: Array | None
    highest_index_first: bool = static(False)

    def estimate(self, key: Array, memory: Any, counts: Counts, delta: Any) -> tuple[Estimate, Any]:
        profiles = sort_profiles(key, counts, highest_index_first=self.highest_index_first)
        return pool(counts, memory.classes, profiles), memory


class LearnedClasses(Grouping):
    scales: ClassVar[dict[str, str]] = {"alpha": "at_least_one"}

    alpha: Array
    rule: clustering.MergeRule = static(None)
    highest_index_first: bool = static(False)

    def is_valid(self) -> ArrayLike:
        return clustering.ALPHA.holds(self.alpha)

    def estimate(self, key: Array, memory: Any, counts: Counts, delta: Any) -> tuple[Estimate, Any]:
        keys, split = random.children(key, 2), jnp.asarray(clustering.DEFAULT_SPLIT)
        classes, _ = clustering.cluster(keys[0], counts, delta, self.alpha, split, self.rule)
        profiles = sort_profiles(keys[1], counts, highest_index_first=self.highest_index_first)
        return pool(counts, classes, profiles), memory

    def _check_size(self, n_states: int, n_actions: int) -> None:
        clustering.check_size(n_states, n_actions)


def known_profiles(classes: Any = None, profiles: Any = None) -> Grouping:
    """The grouping of `c_ucrl_known`. It is told the true classes and profiles, unless given."""
    states = None if profiles is None else ranked_states(profiles)
    return KnownProfiles(classes=_numbered(classes), profiles=states)


def known_classes(classes: Any = None, *, highest_index_first: bool = False) -> Grouping:
    """The grouping of `c_ucrl_classes`. It takes the true or given classes, and learns profiles."""
    return KnownClasses(classes=_numbered(classes), highest_index_first=highest_index_first)


def learned_classes(
    alpha: ArrayLike = clustering.DEFAULT_ALPHA,
    *,
    weighted: bool = False,
    nearest_first: bool = False,
    check_members: bool = True,
    highest_index_first: bool = False,
) -> Grouping:
    """The grouping of `c_ucrl`, which runs `approx_equivalence` before each episode."""
    return LearnedClasses(
        alpha=clustering.ALPHA.scalar(alpha),
        rule=clustering.MergeRule(weighted, nearest_first, check_members),
        highest_index_first=highest_index_first,
    )


def _numbered(classes: Any) -> Array | None:
    """Replace any labels, numbers or text, by integers below S·A."""
    if classes is None:
        return None
    xp: Any = jnp if checks.is_traced(classes) else np
    labels = checks.unmasked("classes", classes) if xp is np else xp.asarray(classes)
    checks.expect_shape("classes", labels, (None, None), "[S, A]")
    if xp is np and (labels != labels).any():
        raise checks.InputError(f"classes{list(checks.first(labels != labels))} is NaN")
    return jnp.asarray(xp.searchsorted(xp.sort(labels.ravel()), labels), jnp.int32)
