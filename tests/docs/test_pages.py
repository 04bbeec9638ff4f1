import csv
import operator
import re
import tomllib

import pytest

import jaxstruct as js
from docs.site.reading import public_names
from tests.helpers import ROOT

WRITTEN = sorted(ROOT.glob("docs/*.md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors(page):
    """Those that GitHub makes of the headings, and those that the site makes of a reference."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    listed = re.findall(r"^::: (\S+)", prose(page), re.M)
    inside = [name for name, _ in public_names() if name.rpartition(".")[0] in listed]
    return slugs + listed + inside


@pytest.mark.parametrize(
    "page",
    [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in WRITTEN if f"(docs/{page.name}" not in readme] == []


def test_the_citation_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


def test_the_papers_table_names_functions_and_tests_that_exist():
    rows = list(csv.DictReader((ROOT / "docs/papers.csv").read_text("utf-8").splitlines()))
    assert rows
    for row in rows:
        for name in row["code"].split():
            assert (ROOT / name).is_file() or callable(operator.attrgetter(name)(js))
        for test in row["tests"].split():
            file, name = test.split("::")
            assert f"def {name}(" in (ROOT / file).read_text("utf-8")
    for name in re.findall(r"`([\w.]+)`", prose(ROOT / "docs/papers.md")):
        operator.attrgetter(name)(js)
