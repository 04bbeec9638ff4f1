"""Stored results are never returned for other code or other input, nor after damage."""

import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import jaxstruct as js
from jaxstruct._io import checkpoints, folders, results
from jaxstruct._study import expansion
from tests.helpers import DATA, SLOW_TO_COMPILE

TABLE = np.zeros(4, np.int32)
STUDY = {"env": "riverswim-4", "horizon": 200, "runs": 3}


class Fixed(js.Learner):
    def plan(self, key, memory, counts):
        return js.Plan(policy=jnp.asarray(TABLE), budget=js.doubling(counts)), memory


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr(folders, "write_figure", lambda *_: None)


def sweep(out, **more):
    return js.sweep(STUDY | {"learner": Fixed} | more, out, progress=False)


@pytest.mark.parametrize("other_libraries", [False, True])
def test_a_change_in_what_a_class_refers_to_is_seen(tmp_path, monkeypatch, other_libraries):
    left = sweep(tmp_path)
    if other_libraries:
        monkeypatch.setattr(expansion, "tracer", lambda: "another")
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[__name__], "TABLE", np.ones(4, np.int32))
        with pytest.raises(ValueError, match="the learner Fixed has changed"):
            sweep(tmp_path, runs=4)
        assert (sweep(None)["pseudo_regret"] == 0).all()  # not JAX's cached program
    xarray.testing.assert_equal(sweep(tmp_path, runs=4).isel(run=slice(3)), left)


@SLOW_TO_COMPILE
def test_an_edit_that_leaves_the_program_alone_resumes_in_another_process(tmp_path):
    (tmp_path / "study.toml").write_text('policy = "mine:Mine"\nmeans = [0, 1]\nhorizon = 9')
    source = "import jaxstruct as js, knobs\nclass Mine(js.bandits.Policy):\n"
    source += " def scores(self, pulls, means, horizon): return means - knobs.COST * pulls\n"

    def run(cost, more=""):
        (tmp_path / "knobs.py").write_text(f"COST = {cost}")
        (tmp_path / "mine.py").write_text(source + more)
        words = [sys.executable, "-B", "-m", "jaxstruct", "sweep", "study.toml", "--out", "out"]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    assert run(1.0).returncode == run(1.0, "def unrelated(): pass").returncode == 0
    assert "the policy mine:Mine has changed" in run(1.000001).stderr


def test_a_changed_file_is_named(tmp_path, cli, refusal):
    words = ["regret", tmp_path / "m.npz", "optimal", "--horizon", 9, "--out", tmp_path / "out"]
    np.savez(words[1], transitions=[[[1]]], rewards=[[0.5]])
    cli(*words)
    np.savez(words[1], transitions=[[[1]]], rewards=[[0.25]])
    assert "the MDP m.npz has changed since they were stored" in refusal(*words)


def test_another_precision_is_refused_by_every_command(tmp_path, cli, refusal):
    shutil.copy(DATA / "regret-format-1.nc", tmp_path / "results.nc")  # it has no record of x64
    old = results.study_of(js.load_results(tmp_path))
    words = [old["env"], *old["learner"], "--horizon", old["horizon"], "--runs", old["runs"]]
    cli("classes", "riverswim-4", "--out", tmp_path / "classes")
    with jax.enable_x64():
        assert "x64 is False there" in refusal(
            "classes", "riverswim-4", "--out", tmp_path / "classes"
        )
        assert "other results" in refusal("regret", *words, "--out", tmp_path)


def zeroed(whole, size):
    for start in range(0, len(whole), size // 2):
        yield whole[:start] + bytes(len(whole[start : start + size])) + whole[start + size :]


@SLOW_TO_COMPILE
def test_a_zeroed_block_anywhere_in_the_results_is_found(tmp_path):
    good, file = sweep(tmp_path), tmp_path / "results.nc"
    for content in [*zeroed(file.read_bytes(), 64), *zeroed(file.read_bytes(), 4096)]:
        file.write_bytes(content)
        try:
            assert js.load_results(file).identical(good)
        except ValueError as error:
            assert "damaged" in str(error) or "not a readable" in str(error)  # noqa: PT017


def test_a_copy_by_another_tool_is_still_checked(tmp_path):
    good = sweep(tmp_path)
    copy = xarray.load_dataset(tmp_path / "results.nc")
    copy.to_netcdf(tmp_path / "copy.nc")
    assert js.load_results(tmp_path / "copy.nc").identical(good)
    copy["regret"][..., -1] = 0
    copy.to_netcdf(tmp_path / "copy.nc")
    with pytest.raises(ValueError, match="checksum of its values"):
        js.load_results(tmp_path / "copy.nc")


def test_a_zeroed_block_in_a_checkpoint_never_gives_other_runs(tmp_path):
    shutil.copytree(DATA / "unfinished-format-1", tmp_path / "unfinished")
    file, good = (
        tmp_path / "unfinished/0-0.npz",
        list(checkpoints.read_pieces(tmp_path / "unfinished")),
    )
    for content in zeroed(file.read_bytes(), 32):
        file.write_bytes(content)
        if found := list(checkpoints.read_pieces(tmp_path / "unfinished")):
            np.testing.assert_equal(found, good)


def test_an_empty_header_says_what_to_do(tmp_path):
    shutil.copytree(DATA / "unfinished-format-1", tmp_path / "unfinished")
    (tmp_path / "unfinished/study.json").write_text("")
    with pytest.raises(ValueError, match=r"is empty or damaged.*delete .*unfinished"):
        sweep(tmp_path)
    (tmp_path / "unfinished/0-0.npz").unlink()  # now nothing can be lost
    assert sweep(tmp_path).sizes["run"] == 3
