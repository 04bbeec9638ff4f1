"""The figures that the pages quote are those of the tables that the experiments write."""

import csv
import re
from decimal import Decimal

import pytest

from tests.helpers import ROOT

NUMBER = r"\d(?:[\d,.]*\d)?"
TABLES = sorted(ROOT.glob("docs/tables/*.csv"))


def rounds_to(cell, quoted):
    quoted = Decimal(quoted.replace(",", ""))
    return Decimal(cell).quantize(quoted) == quoted


def is_measured(mean, tail):
    """Whether one row of a table has that mean and that 95th percentile."""
    for table in TABLES:
        for row in csv.DictReader(table.read_text("utf-8").splitlines()):
            means = [row[name] for name in row if name in ("mean", "large_gaps")]
            tails = [row[name] for name in row if name.endswith("p95")]
            if tails and rounds_to(means[0], mean) and rounds_to(tails[0], tail):
                return True
    return False


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_each_quoted_mean_and_tail_is_in_a_table(page):
    quoted = re.findall(rf"({NUMBER}) \(({NUMBER})\)", (ROOT / page).read_text("utf-8"))
    assert quoted
    assert [pair for pair in quoted if not is_measured(*pair)] == []


def test_a_mean_with_another_rows_tail_is_not_in_a_table():
    first, second, *_ = csv.DictReader(
        (ROOT / "docs/tables/league.csv").read_text("utf-8").splitlines()
    )
    assert is_measured(first["mean"], first["p95"])
    assert not is_measured(first["mean"], second["p95"])


def test_each_table_is_written_by_an_experiment_and_linked_from_the_results():
    scripts = "".join(path.read_text("utf-8") for path in ROOT.glob("experiments/*.py"))
    written = re.findall(r'write_table\("([\w-]+)"', scripts)
    linked = re.findall(r"tables/([\w-]+)\.csv", (ROOT / "docs/results.md").read_text("utf-8"))
    assert set(written) == set(linked) == {table.stem for table in TABLES}
