"""What earlier releases stored opens, goes on and grows. tests/data/make_releases.py stored it."""

import errno
import itertools
import json
import os
import shutil
import tarfile

import numpy as np
import pytest
import xarray

import jaxstruct as js
from tests.data.make_releases import AGENTS, COMMANDS, KEPT, STUDY, play
from tests.helpers import DATA, KEY, SLOW_TO_COMPILE, quick_for

FIRST, SECOND = "cf1f93f", "69fe553"
RELEASES = pytest.mark.parametrize("release", [FIRST, SECOND], indirect=True)
LATEST = pytest.mark.parametrize("release", [SECOND], indirect=True)


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    with tarfile.open(DATA / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def sweep(study, out, made):
    """Run a study in a folder, check it against one run afresh, and count its new runs."""
    made.clear()
    js.sweep(study, out, progress=False)
    count, afresh = len(made), js.sweep(study, progress=False)
    xarray.testing.assert_allclose(js.load_results(out), afresh, atol=0.01)  # by the gain's digits
    return count


@RELEASES
def test_every_file_opens_whole_and_reading_writes_nothing(release, tmp_path, cli):
    before = contents(tmp_path)
    for file in tmp_path.rglob("results.nc"):
        xarray.testing.assert_equal(js.load_results(file.parent), xarray.load_dataset(file))
    assert "nearest_first" in cli("report", "spelt", "ucrl3").out
    assert contents(tmp_path) == before


@RELEASES
@pytest.mark.parametrize("name", quick_for(COMMANDS, "regret"))
def test_a_command_goes_on(release, name, made, cli):
    if (name, release) != ("team", FIRST):
        before = js.load_results(name)
        cli(*COMMANDS[name].split(), "--runs", 4, "--out", name)
        assert set(made) == {3}
        kept = [x for x in before if "run" in before[x].dims]
        xarray.testing.assert_equal(js.load_results(name)[kept].isel(run=slice(3)), before[kept])


@RELEASES
def test_objects_go_on_though_their_classes_have_other_names(release, made):
    study = STUDY | {"env": js.envs.river_swim(4), "learner": js.ucrl2_l(0.2), "runs": 4}
    assert sweep(study, "objects", made) == 1


@LATEST
def test_an_edit_too_small_for_a_rerun_to_show_is_seen(release, made):
    river = js.envs.river_swim(4, left_reward=0.0050001)
    assert sweep(STUDY | {"env": river, "learner": js.ucrl2_l(0.2)}, "objects", made) == 3


@pytest.mark.parametrize("release", [FIRST], indirect=True)
@SLOW_TO_COMPILE
def test_old_spellings_and_defaults_are_translated(release, made):
    spelt = {"learner": "c-ucrl", "nearest_first": True, "check_members": False, "runs": 4}
    assert sweep(STUDY | spelt, "spelt", made) == 1
    both = {"learner": "ucrl3", "printed_interval": [False, True]}
    assert sweep(STUDY | both, "ucrl3", made) == 3


@LATEST
def test_a_study_grows_from_its_earlier_forms_and_its_states(release, made, steps):
    assert sweep(KEPT | {"delta": [0.5, 0.3, 0.2]}, "kept", made) == 3
    steps.clear()
    sweep(KEPT | {"horizon": 4000}, "kept", made)
    sweep(STUDY | {"learner": js.ucrl2_l(0.2), "horizon": 4000}, "kept-object", made)
    assert steps == [([2000] * 3, 4000)] * 3


@LATEST
def test_a_study_killed_within_a_run_goes_on(release, made, steps):
    assert sweep(STUDY | {"delta": [0.05, 0.2]}, "killed", made) == 3
    assert steps == [([999] * 3, 2000)]


@LATEST
def test_runs_that_now_come_out_otherwise_are_made_again_and_the_old_ones_kept(
    release, made, tmp_path
):
    before = js.load_results("objects")
    study = STUDY | {"env": js.envs.river_swim(4), "learner": js.ucrl2_l(radius_scale=0.2)}
    with pytest.warns(UserWarning, match="differ from what these versions give"):
        assert sweep(study, "objects", made) == 3
    (kept,) = tmp_path.glob("objects/results-*.nc")
    xarray.testing.assert_identical(js.load_results(kept), before)


@LATEST
@SLOW_TO_COMPILE
def test_damage_to_an_earlier_form_stops_nothing(release, made, tmp_path):
    file = tmp_path / "kept/earlier/1/results.nc"
    file.write_bytes(file.read_bytes()[:500])
    (tmp_path / "killed/unfinished/study.json").write_text("")
    assert sweep(KEPT | {"delta": [0.2, 0.5]}, "kept", made) == 3
    assert sweep(STUDY, "killed", made) == 3


@LATEST
@SLOW_TO_COMPILE
def test_a_full_disk_at_any_write_of_a_migration_loses_nothing(release, made, steps, tmp_path):
    replace, before, study = os.replace, js.load_results("kept"), KEPT | {"delta": [0.2]}
    for nth in itertools.count():
        out, calls = shutil.copytree("kept", tmp_path / str(nth)), itertools.count()

        def failing(draft, file, nth=nth, calls=calls):
            if next(calls) == nth:
                raise OSError(errno.ENOSPC, "No space left")
            replace(draft, file)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", failing)
            try:
                js.sweep(study, out, progress=False)
                break
            except OSError:
                found = js.load_results(out)
                xarray.testing.assert_equal(found, before.sel(delta=found["delta"]))
        steps.clear()
        xarray.testing.assert_equal(js.sweep(study, out, progress=False), before.sel(delta=[0.2]))
        js.sweep(study | {"horizon": 4000}, out, progress=False)
        assert steps == [([2000] * 3, 4000)]
    assert nth > 4


def test_runs_of_an_unfinished_study_are_used(tmp_path, made):
    shutil.copytree(DATA / "unfinished-format-1", tmp_path / "unfinished")
    with pytest.raises(ValueError, match="unfinished study"):
        js.load_results(tmp_path)
    assert sweep(STUDY | {"delta": [0.01, 0.05]}, tmp_path, made) == 3
    assert json.loads(js.load_results(tmp_path).earlier_versions)[0]["jaxstruct"] == "0.1.0"


@LATEST
@pytest.mark.parametrize("name", AGENTS)
def test_a_saved_agent_goes_on(release, name):
    agent = js.Agent(KEY, getattr(js, name)(), 4, 2).restore(f"{name}.npz")
    assert play(agent, 200) == np.load(f"{name}-next.npy").tolist()
    with pytest.raises(ValueError, match="another agent"):
        js.Agent(KEY, js.ucrl2_l(0.1), 4, 2).restore(f"{name}.npz")
