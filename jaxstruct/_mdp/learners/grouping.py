"""Groupings, which decide whose samples a learner pools. Those of C-UCRL are in `c_ucrl`."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import checks, static
from jaxstruct._core.calls import Configurable
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.episode_rule import Budget, doubling
from jaxstruct._mdp.protocol import Briefing, Memory
from jaxstruct._mdp.structure.pooling import Estimate, pool
from jaxstruct._mdp.structure.profiles import BOTH


class Grouping(Configurable):
    """The base class of groupings, which pool a `Planner`'s counts before each episode.

    A subclass defines `estimate`, and `init` if it keeps a memory. Like a `Learner`, it is a frozen
    dataclass with traced fields, and has `told` and `is_valid`.

    Attributes:
        by: "transitions" if it pools no rewards. The counts of pairs then always end episodes, and
            a run's `misclustering` is against the true classes of transitions. Static.
        per_pair: A class attribute. An episode ends when the count of a class has grown enough and,
            unless this is False, also when that of one pair has.
    """

    by: str = static(BOTH)

    per_pair: ClassVar[bool] = True

    def told(self) -> tuple[str, ...]:
        return ()

    def is_valid(self) -> ArrayLike:
        return True

    def init(self, key: Array, briefing: Briefing) -> Memory:
        """Make the grouping's memory. By default it has none.

        Args:
            key: A random key.
            briefing: The MDP's sizes, and whatever `told` names.

        Returns:
            The memory for the first episode, a pytree of fixed shapes and dtypes.
        """
        return None

    def estimate(
        self, key: Array, memory: Memory, counts: Counts, delta: ArrayLike
    ) -> tuple[Estimate, Memory]:
        """Pool the counts before an episode. A subclass must define this.

        Args:
            key: A new random key.
            memory: What `init` or the last call returned.
            counts: All that has been seen.
            delta: The learner's δ, or 0.05 if it has none.

        Returns:
            A result of `pool`, and the new memory.
        """
        raise NotImplementedError(f"{type(self).__name__} must define estimate")

    def budget(self, counts: Counts, classes: Array, growth: ArrayLike) -> Budget:
        """Decide when the episode ends. By default this is `doubling`.

        Args:
            counts: All that has been seen.
            classes: [S, A] the estimate's labels.
            growth: The learner's `growth`.

        Returns:
            The steps that the episode may take.
        """
        return doubling(counts, classes, per_pair=self.per_pair or self.by != BOTH, growth=growth)


class NoPooling(Grouping):
    per_pair: ClassVar[bool] = False  # each pair is a class already

    def estimate(
        self, key: Array, memory: Memory, counts: Counts, delta: ArrayLike
    ) -> tuple[Estimate, Memory]:
        return pool(counts), memory

    def budget(self, counts: Counts, classes: Array, growth: ArrayLike) -> Budget:
        return doubling(counts, growth=growth)


class Told(Grouping):
    """Each field named in `tables` is the user's own table, or None to ask for the true one."""

    tables: ClassVar[dict[str, str]]  # by name, the axes

    def _given(self) -> dict[str, Array]:
        return {name: own for name in self.tables if (own := getattr(self, name)) is not None}

    def told(self) -> tuple[str, ...]:
        wanted = (name for name in self.tables if name not in self._given())
        return tuple(self._true_classes if name == "classes" else name for name in wanted)

    @property
    def _true_classes(self) -> str:
        return "classes" if self.by == BOTH else "transition_classes"

    def is_valid(self) -> ArrayLike:
        if (profiles := self._given().get("profiles")) is None:
            return True
        ordered = jnp.sort(profiles)
        in_range = (ordered >= 0) & (ordered < len(ordered))
        return in_range.all() & (jnp.diff(ordered) > 0).all()

    def init(self, key: Array, briefing: Briefing) -> Briefing:
        for name, table in self._given().items():
            shape = (briefing.n_states, briefing.n_actions, *table.shape[2:])
            checks.expect_shape(name, table, shape, self.tables[name])
        true = {"classes": getattr(briefing, self._true_classes), "profiles": briefing.profiles}
        tables = true | self._given()
        return dataclasses.replace(briefing, classes=tables["classes"], profiles=tables["profiles"])


def numbered(classes: ArrayLike | None) -> Array | None:
    """Replace any labels, numbers or text, by integers below S·A."""
    if classes is None:
        return None
    xp = jnp if checks.is_traced(classes) else np
    labels = checks.unmasked("classes", classes) if xp is np else xp.asarray(classes)
    checks.expect_shape("classes", labels, (None, None), "[S, A]")
    if xp is np and (labels != labels).any():
        raise checks.InputError(f"classes{list(checks.first(labels != labels))} is NaN")
    return jnp.asarray(xp.searchsorted(xp.sort(labels.ravel()), labels), jnp.int32)
