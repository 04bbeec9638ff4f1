"""Hashes the algorithms that a user brings to a study, to detect a change when it resumes."""

import dataclasses
import re
from typing import Any

import jax

from jaxstruct._core import PyTree
from jaxstruct._io.results import digest
from jaxstruct._mdp.learners.planner import Planner, has_own_discount

# A hash covers the names of the classes and functions in a pytree. So that stored studies still
# resume, the parts of the built-in learners are hashed under the names that format 1 gave them.
_STORED_NAMES = {
    "CustomNode(PosteriorSampling[": "CustomNode(Sampling[",
    "CustomNode(NoPooling[": "CustomNode(Grouping[",
    "function laplace_set": "function _pooled",
    "function weighted_laplace_set": "function _weighted",
    "function jaksch_set": "function _jaksch",
    "function printed_set": "function ucrl3_set",
    "function minimal_printed_set": "function minimal_ucrl3_set",
    "nearest_first=": "printed_rule=",
    "check_members=": "remark9=",
}


class _Absent(PyTree):
    """Stands in a field that format 1 did not have, and is left out of the hash."""


def _is_planner(node: Any) -> bool:
    return isinstance(node, Planner)


def _without_later_fields(node: Any) -> Any:
    if _is_planner(node) and not has_own_discount(node) and node.discount == 1:
        return dataclasses.replace(node, discount=_Absent())
    return node


def fingerprint(built: list[Any], code: str) -> str:
    """Hash the algorithms' values and structures, and the `code` of their module."""
    built = jax.tree.map(_without_later_fields, built, is_leaf=_is_planner)
    structures = str([jax.tree.structure(one) for one in built])
    for part in jax.tree.leaves(built, is_leaf=_is_planner):
        if isinstance(part, Planner):
            own = stored = str(jax.tree.structure(part)).removeprefix("PyTreeDef(")[:-1]
            for name, stored_name in _STORED_NAMES.items():
                stored = stored.replace(name, stored_name)
            structures = structures.replace(own, stored)
    structures = structures.replace(", CustomNode(_Absent[()], [])", "")
    structures = structures.replace("CustomNode(ColME[", "CustomNode(Dense[")
    return digest(built, (code + re.sub(r" at 0x\w+", "", structures)).encode())
