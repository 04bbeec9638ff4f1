import json

import pytest

import jaxstruct as js
from jaxstruct._core import names
from jaxstruct._families import FAMILIES
from jaxstruct._study.fingerprints import fingerprint
from tests.helpers import DATA

STORED = json.loads((DATA / "fingerprints-format-1.json").read_text())
ALGORITHMS = {name: f for family in FAMILIES for name, f in family.algorithms.items()}


@pytest.mark.parametrize("name", STORED)
def test_a_built_in_algorithm_passed_from_python_keeps_its_stored_hash(name):
    """Otherwise a study that holds it could be neither resumed nor extended."""
    assert (
        fingerprint([names.call(ALGORITHMS[name], sigma=0.5, printed_interval=True)], "")
        == STORED[name]
    )


def test_any_change_alters_the_hash():
    learners = js.c_ucrl(), js.c_ucrl(0.1), js.c_ucrl(weighted=True), js.c_ucrl(nearest_first=True)
    assert len({fingerprint([one], code) for one in learners for code in ("", "x = 1")}) == 8
