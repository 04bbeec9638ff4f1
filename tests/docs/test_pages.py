import operator
import re

import pytest

import jaxstruct as js
from tests.helpers import ROOT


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


def test_the_papers_table_names_functions_and_tests_that_exist():
    table = (ROOT / "docs/papers.md").read_text("utf-8").partition("\n## ")[2]
    for name in re.findall(r"`([\w.]+)`", table):
        assert callable(operator.attrgetter(name)(js))
    tests = re.findall(r"([\w/]+)/(\w+)::(\w+)", table)
    assert len(tests) == table.count("::")
    for folder, file, test in tests:
        source = (ROOT / "tests" / folder / f"test_{file}.py").read_text("utf-8")
        assert f"def test_{test}(" in source
