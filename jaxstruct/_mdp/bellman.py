"""What a planner needs of a model: its Bellman operator, and the changes that suit any model."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, TypeVar, runtime_checkable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstruct._core import PyTree
from jaxstruct._mdp.model import MDP

Bellman = Callable[[Array], Array]


class Model(Protocol):
    """A pytree that stands for an MDP or a set of them, with rewards rescaled to [0, 1]."""

    def bellman(self) -> Bellman:
        """The map from [S] values to the [S, A] largest r + p·values."""


@runtime_checkable
class ConfidenceSet(Model, Protocol):
    def contains(self, mdp: MDP) -> Array:
        """Whether the set holds `mdp`."""


@dataclasses.dataclass(frozen=True)
class Backup:
    """A `bellman` map that takes the largest value too, which saves a kernel where it is known."""

    given_best: Callable[[Array, ArrayLike], Array]
    block: int = 8  # sweeps for each test of convergence, on the parallel schedule
    is_small: bool = True  # enough to compile each sweep of a block apart

    def __call__(self, values: Array) -> Array:
        return self.given_best(values, values.max())


class Discounted(PyTree):
    """A model in which the next state's value counts for `discount` times as much."""

    model: Model
    discount: Array

    def bellman(self) -> Bellman:
        inner, discount = self.model.bellman(), self.discount
        if isinstance(inner, Backup):
            return Backup(
                lambda values, best: inner.given_best(discount * values, discount * best),
                inner.block,
            )
        return lambda values: inner(discount * values)


class Restricted(PyTree):
    """A model in which only the actions of an [S, A] mask can be taken."""

    model: Model
    mask: Array

    def bellman(self) -> Bellman:
        def masked(q: Array) -> Array:
            return jnp.where(self.mask, q, -jnp.inf)

        inner = self.model.bellman()
        if isinstance(inner, Backup):
            return Backup(lambda values, best: masked(inner.given_best(values, best)), inner.block)
        return lambda values: masked(inner(values))


def restricted(model: Model, mask: Array | None) -> Model:
    return model if mask is None else Restricted(model=model, mask=mask)


AnyModel = TypeVar("AnyModel", bound=Model)


def with_rewards(model: AnyModel, rewards: Array) -> AnyModel:
    """Return a model or a confidence set with the same transitions and exactly these rewards."""
    if not dataclasses.is_dataclass(model):
        raise TypeError("known rewards need a model that is a dataclass with the field rewards")
    exact = {"reward_radius": jnp.zeros_like(rewards)} if hasattr(model, "reward_radius") else {}
    return dataclasses.replace(model, rewards=rewards, **exact)
