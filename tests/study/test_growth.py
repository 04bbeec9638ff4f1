"""Studies that gain or lose settings, or go on to a longer horizon."""

import json
import shutil

import numpy as np
import pytest
import xarray

import jaxstruct as js
from jaxstruct._io import checkpoints
from jaxstruct._study import legs
from tests.helpers import DATA

STUDY = {
    "env": "riverswim-4",
    "learner": "ucrl2-l",
    "delta": [0.05, 0.2],
    "horizon": 2000,
    "runs": 3,
}


def grown(study, folder, made):
    """Run a study in a folder, check it against one run at once, and count its new runs."""
    made.clear()
    js.sweep(study, folder, progress=False)
    count = len(made)
    xarray.testing.assert_equal(js.load_results(folder), js.sweep(study, progress=False))
    return count


def test_only_what_is_new_is_computed_and_nothing_is_deleted(tmp_path, made):
    control = {"name": "ucrl2-l", "radius_scale": 0.2}
    other = {"name": "riverswim-4", "left_reward": 0.1}
    for change, runs in [
        ({}, 6),
        ({"delta": [0.3, 0.2, 0.05]}, 3),
        ({"learner": [control, "ucrl2-l"]}, 6),  # and 0.3 is gone
        ({"env": [other, "riverswim-4"], "runs": 4}, 8 + 2),
        ({"delta": 0.3}, 0),
        ({"radius_scale": [1, 0.2]}, 0),  # the control, under another name
        ({"horizon": 3000}, 6),
        ({}, 0),
    ]:
        assert grown(STUDY | change, tmp_path, made) == runs
    assert js.load_results(tmp_path / "earlier" / "1").sizes["delta"] == 3


def test_an_unfinished_study_can_grow_and_loses_nothing(tmp_path, made):
    shutil.copytree(DATA / "unfinished-format-1", tmp_path / "unfinished")
    js.sweep(STUDY | {"delta": [0.01, 0.05]}, tmp_path, progress=False)
    assert len(made) == 3
    assert [cell for cell, _ in checkpoints.read_pieces(tmp_path / "earlier/1/unfinished")] == [0]


def test_format_1_results_can_grow(tmp_path, made, cli):
    for name in ("sweep", "regret"):
        (tmp_path / name).mkdir()
        shutil.copy(DATA / f"{name}-format-1.nc", tmp_path / name / "results.nc")
    study = STUDY | {"learner": ["optimal", "ucrl2-l"], "delta": [0.2, 0.1, 0.05], "checkpoints": 5}
    before, after = js.load_results(tmp_path / "sweep"), js.sweep(study, tmp_path / "sweep")
    assert len(made) == 3
    xarray.testing.assert_equal(after["regret"].reindex_like(before), before["regret"])
    cli(
        "regret",
        "riverswim-4",
        "c-ucrl",
        "optimal",
        "--horizon",
        500,
        "--runs",
        2,
        "--out",
        tmp_path / "regret",
    )
    assert len(made) == 3 + 2
    assert "ucrl2-l" in js.load_results(tmp_path / "regret/earlier/1")["learner"]


def test_a_changed_file_or_learner_is_refused_when_the_study_grows_too(tmp_path, made):
    def mine(delta=0.05):
        return js.ucrl2_l(delta, radius_scale=scale)

    file, scale = tmp_path / "office.txt", 1.0
    file.write_text("S.G")
    study = STUDY | {"env": file, "learner": mine}
    js.sweep(study, tmp_path / "out")
    assert grown(study | {"delta": [0.05, 0.2, 0.3]}, tmp_path / "out", made) == 3
    scale = 0.5
    with pytest.raises(ValueError, match="learner mine has changed"):
        js.sweep(study, tmp_path / "out")
    scale = 1.0
    file.write_text(".SG")
    with pytest.raises(ValueError, match=r"office\.txt has changed"):
        js.sweep(study | {"delta": [0.05, 0.4]}, tmp_path / "out")


@pytest.fixture
def steps(monkeypatch):
    """The times at which the runs of each leg began and ended."""
    found, with_leg = [], legs.Legs._with_leg

    def spy(self, until, start=None, runs=None):
        found.extend([] if start is None else [(start.time.tolist(), until)])
        return with_leg(self, until, start, runs)

    monkeypatch.setattr(legs.Legs, "_with_leg", spy)
    return found


def test_a_longer_horizon_goes_on_from_kept_states(tmp_path, made, steps):
    study = STUDY | {"delta": 0.05, "keep": ["states", "counts", "policy", "classes"]}
    grown(study, tmp_path, made)
    grown(study | {"horizon": 6000, "runs": 4}, tmp_path, made)
    assert steps == [([0] * 3, 2000), ([2000] * 3 + [0], 6000)]
    data, mdp = js.load_results(tmp_path).squeeze(), js.envs.river_swim(4)
    np.testing.assert_array_equal(data["last_policy"][0], js.solve(mdp).policy)
    assert (data["visits"].sum(["state", "action"]) == 6000).all()
    with pytest.warns(UserWarning, match="start afresh"):
        grown(study | {"horizon": 7001, "runs": 4}, tmp_path, made)


def test_a_single_long_run_survives_an_interruption(tmp_path, made, steps, monkeypatch):
    monkeypatch.setattr(legs, "_FIRST_LEG", 333)
    monkeypatch.setattr(legs, "_SHORT_SECONDS", 0)
    study, write = STUDY | {"delta": 0.05, "runs": 1}, legs.write_archive

    def dying(file, arrays):
        write(file, arrays)
        if arrays["time"] == 999:
            raise KeyboardInterrupt

    monkeypatch.setattr(legs, "write_archive", dying)
    with pytest.raises(KeyboardInterrupt):
        js.sweep(study, tmp_path)
    grown(study, tmp_path, made)
    assert [time for (time,), _ in steps] == list(range(0, 2000, 333))
    assert not (tmp_path / "states").exists()


def test_several_folders_are_joined(tmp_path, cli, refusal, made):
    changes = {
        "a": {},
        "b": {"env": "riverswim-6", "delta": 0.2},
        "c": {"radius_scale": 0.2, "delta": 0.2},
    }
    parts = {name: js.sweep(STUDY | x, tmp_path / name) for name, x in changes.items()}
    data = js.load_results(*(tmp_path / name for name in changes))
    assert data["regret"].dims == ("env", "learner", "delta", "radius_scale", "run", "time")
    own = data["regret"].sel(env="riverswim-6", radius_scale=1)
    np.testing.assert_array_equal(own.sel(delta=0.2), parts["b"]["regret"][0])
    assert own.sel(delta=0.05).isnull().all()
    assert len(js.summarize(data)) == 4
    assert "riverswim-6" in cli("report", tmp_path / "a", tmp_path / "b", "--columns", "delta").out
    cli("plot", tmp_path / "a", tmp_path / "b", "--against", "n_states", "--select", "delta=0.2")
    assert (tmp_path / "a" / "joined.png").exists()
    assert json.loads(js.load_results(tmp_path / "a", tmp_path / "a").study)["runs"] == 3
    assert "one kind" in refusal("report", tmp_path / "a", DATA / "colme-format-1.nc")
