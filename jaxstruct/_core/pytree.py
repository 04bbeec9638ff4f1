"""The base class of the package's containers."""

import dataclasses
from typing import Any, dataclass_transform

import jax


@dataclass_transform(frozen_default=True, kw_only_default=True)
class PyTree:
    """Makes each subclass a frozen dataclass that JAX treats as a pytree.

    Fields are keyword-only, so that adding one breaks no caller. A field is traced unless it
    is declared with `static`.
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
        jax.tree_util.register_dataclass(cls)


def static(default: object) -> Any:  # noqa: ANN401 (it stands for a value of any field)
    """Declare a field whose value is part of the compiled program."""
    return dataclasses.field(default=default, metadata={"static": True})
