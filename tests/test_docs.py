import operator
import re
from pathlib import Path

import numpy as np
import pytest

import jaxstruct as js
from docs import reference

ROOT = Path(__file__).parent.parent


def test_the_manuals_own_learner_learns():
    names = {"__name__": __name__}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/learners.md").read_text("utf-8"), re.S)[1],
        names,
    )
    first_half, second_half = np.diff(names["run"].pseudo_regret[49::50], prepend=0)
    assert second_half < first_half / 10


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_api_reference_is_current():
    assert (ROOT / "docs/api.md").read_text("utf-8") == reference.page()


def test_the_papers_table_names_functions_and_tests_that_exist():
    table = (ROOT / "docs/papers.md").read_text("utf-8").partition("\n## ")[2]
    for name in re.findall(r"`([\w.]+)`", table):
        assert callable(operator.attrgetter(name)(js))
    for file, test in re.findall(r"(\w+)::(\w+)", table):
        assert f"def test_{test}(" in (ROOT / f"tests/test_{file}.py").read_text("utf-8")
