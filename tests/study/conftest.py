import pytest

from jaxstruct._io import checkpoints, folders
from jaxstruct._report.report import Report
from jaxstruct._runtime import batch
from jaxstruct._study import grid, legs


@pytest.fixture
def made(monkeypatch):
    """The runs computed from here on. Every chunk is written at once, and nothing is drawn."""
    runs = []

    class Counting(batch.Batch):
        def chunks(self, *arguments):
            for lanes, part in super().chunks(*arguments):
                runs.extend(lanes)
                yield lanes, part

    for module in (grid, legs):
        monkeypatch.setattr(module, "Batch", Counting)
    monkeypatch.setattr(checkpoints, "_LONGEST_SECONDS", 0)
    monkeypatch.setattr(folders, "write_figure", lambda *_: None)
    monkeypatch.setattr(Report, "draw", lambda *_: None)
    return runs
