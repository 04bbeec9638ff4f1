"""Hashes the algorithms that a user brings to a study, to detect a change when it resumes."""

import re
from typing import Any

import jax

from jaxstruct._io.results import digest
from jaxstruct._mdp.learners.planner import Planner

# A hash covers the names of the classes and functions in a pytree. So that stored studies still
# resume, the parts of the built-in learners are hashed under the names that format 1 gave them.
_STORED_NAMES = {
    "CustomNode(PosteriorSampling[": "CustomNode(Sampling[",
    "CustomNode(NoPooling[": "CustomNode(Grouping[",
    "function laplace_set": "function _pooled",
    "function weighted_laplace_set": "function _weighted",
    "function jaksch_set": "function _jaksch",
    "nearest_first=": "printed_rule=",
    "check_members=": "remark9=",
}


def fingerprint(built: list[Any], code: str) -> str:
    """Hash the algorithms' values and structures, and the `code` of their module."""
    structures = str([jax.tree.structure(one) for one in built])
    for part in jax.tree.leaves(built, is_leaf=lambda node: isinstance(node, Planner)):
        if isinstance(part, Planner):
            own = stored = str(jax.tree.structure(part)).removeprefix("PyTreeDef(")[:-1]
            for name, stored_name in _STORED_NAMES.items():
                stored = stored.replace(name, stored_name)
            structures = structures.replace(own, stored)
    return digest(built, (code + re.sub(r" at 0x\w+", "", structures)).encode())
