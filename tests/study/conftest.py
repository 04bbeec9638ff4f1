import pytest

from jaxstruct._io import folders, store
from jaxstruct._report.report import Report
from jaxstruct._runtime import batch
from jaxstruct._study import grid, legs


@pytest.fixture
def made(monkeypatch):
    """The runs that studies make from here on, without those that only check stored ones.

    Every chunk is written at once, and nothing is drawn.
    """
    runs = []

    class Counting(batch.Batch):
        def chunks(self, *arguments):
            for lanes, part in super().chunks(*arguments):
                runs.extend(lanes)
                yield lanes, part

    for module in (grid, legs):
        monkeypatch.setattr(module, "Batch", Counting)
    monkeypatch.setattr(store, "_LONGEST_SECONDS", 0)
    monkeypatch.setattr(folders, "write_figure", lambda *_: None)
    monkeypatch.setattr(Report, "draw", lambda *_: None)
    return runs


@pytest.fixture
def steps(monkeypatch):
    """The times at which the runs of each leg began and ended."""
    found, with_leg = [], legs.Legs._with_leg

    def spy(self, until, start=None, runs=None):
        found.extend([] if start is None else [(start.time.tolist(), until)])
        return with_leg(self, until, start, runs)

    monkeypatch.setattr(legs.Legs, "_with_leg", spy)
    return found
