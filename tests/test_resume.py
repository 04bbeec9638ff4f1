"""Studies that are interrupted, extended, or spread over processes and devices."""

import errno
import functools
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import xarray

import jaxstruct as js
from jaxstruct._app import cells, journal, store, sweep
from jaxstruct._core import batch

TEXT = 'env = "riverswim-4"\nlearner = "ucrl2-l"\ndelta = [0.05, 0.2]\nhorizon = 2000\nruns = 41\n'
STUDY = tomllib.loads(TEXT)
# The command line, killed just before it puts its n-th file of some kind in place.
DYING = """
import os, sys
from jaxstruct._app import cli, journal
journal._LONGEST_SECONDS = 0
ending, left, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
def replace(draft, file, replace=os.replace):
    global left
    left -= str(file).endswith(ending)
    if not left:
        os.kill(os.getpid(), number)
    replace(draft, file)
os.replace = replace
del sys.argv[1:4]
cli.main()
"""


@functools.cache
def unbroken():
    return js.sweep(STUDY, progress=False)


@pytest.fixture
def made(monkeypatch):
    """The runs computed from here on. Every chunk is written at once, and nothing is drawn."""
    unbroken()
    runs = []

    class Counting(batch.Batch):
        def chunks(self, spans):
            for lanes, results in super().chunks(spans):
                runs.extend(lanes)
                yield lanes, results

    monkeypatch.setattr(cells, "Batch", Counting)
    monkeypatch.setattr(journal, "_LONGEST_SECONDS", 0)
    monkeypatch.setattr(sweep, "FIGURES", {})
    return runs


def assert_finished(folder):
    xarray.testing.assert_identical(js.load_results(folder), unbroken())
    assert (folder / "summary.csv").read_text() == store.as_csv(js.summarize(unbroken()))
    assert not (folder / "unfinished").exists()


def kept(folder):
    return sum(np.load(file)["run"].size for file in folder.glob("unfinished/*.npz"))


def command(folder, *words):
    (folder / "study.toml").write_text(TEXT)
    return [*map(str, words), "sweep", str(folder / "study.toml"), "--out", str(folder / "out")]


def test_killed_again_and_again_it_ends_with_the_same_results(tmp_path, made):
    out, counts = tmp_path / "out", []
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for ending, nth, cause in [
        (".npz", 3, signal.SIGKILL),
        (".npz", 4, signal.SIGINT),
        (".nc", 1, signal.SIGKILL),
    ]:
        words = command(tmp_path, sys.executable, "-c", DYING, ending, nth, int(cause))
        assert subprocess.run(words, env=env, capture_output=True).returncode == -cause
        counts.append(kept(out))
    assert 0 < counts[0] < counts[1] < counts[2] == 82
    with pytest.raises(ValueError, match="unfinished study"):
        js.load_results(out)
    with pytest.raises(ValueError, match="horizon is 2000 there"):
        js.sweep(STUDY | {"horizon": 10}, out)
    damaged = next(out.glob("unfinished/*.npz"))
    lost = np.load(damaged)["run"].tolist()
    damaged.write_bytes(damaged.read_bytes()[:-40])
    js.sweep(STUDY, out)
    assert sorted(made) == sorted(lost)
    assert_finished(out)


@pytest.mark.parametrize(
    "trouble", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr
)
@pytest.mark.parametrize(
    ("ending", "nth"), [(".json", 1), (".npz", 1), (".npz", 4), (".nc", 1), (".csv", 1)]
)
def test_a_full_disk_or_an_interrupt_at_any_write(tmp_path, made, trouble, ending, nth):
    calls, replace = itertools.count(1), os.replace

    def failing(draft, file):
        if file.suffix == ending and next(calls) == nth:
            raise trouble
        replace(draft, file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", failing)
        with pytest.raises(type(trouble)):
            js.sweep(STUDY, tmp_path)
    missing = 0 if ending == ".csv" else 82 - kept(tmp_path)
    made.clear()
    js.sweep(STUDY, tmp_path)
    assert len(made) == missing
    assert_finished(tmp_path)


def test_raising_runs_makes_only_the_new_seeds(tmp_path, made, cli):
    js.sweep(STUDY | {"runs": 30}, tmp_path / "study")
    made.clear()
    js.sweep(STUDY, tmp_path / "study")
    assert sorted(made) == sorted(2 * [*range(30, 41)])
    assert_finished(tmp_path / "study")

    made.clear()
    for runs in (30, 41):
        cli(
            "regret",
            "riverswim-4",
            "ucrl2-l",
            "--horizon",
            2000,
            "--runs",
            runs,
            "--out",
            tmp_path / "one",
        )
    assert sorted(made) == [*range(41)]
    np.testing.assert_array_equal(
        js.load_results(tmp_path / "one")["regret"], unbroken()["regret"][0, :, 0]
    )


def test_a_format_1_checkpoint_is_resumed(tmp_path, made):
    checkpoint = Path(__file__).parent / "data" / "unfinished-format-1"
    shutil.copytree(checkpoint, tmp_path / "unfinished")
    data, piece = js.sweep(STUDY, tmp_path), np.load(checkpoint / "0-0.npz")
    assert len(made) == 82 - 3
    np.testing.assert_array_equal(data["regret"][0, 0, 0, piece["run"]], piece["regret"])


def test_format_1_results_are_extended(tmp_path, made, cli):
    shutil.copy(Path(__file__).parent / "data" / "regret-format-1.nc", tmp_path / "results.nc")
    before = js.load_results(tmp_path)
    study = store.study_of(before)
    sizes = ["--horizon", study["horizon"], "--runs", study["runs"] + 1]
    cli("regret", study["env"], *study["learner"], *sizes, "--out", tmp_path)
    assert made == [study["runs"]] * 2
    kept = ["regret", "episodes", "left_confidence_set"]
    xarray.testing.assert_equal(js.load_results(tmp_path)[kept].isel(run=slice(-1)), before[kept])


def test_a_study_that_fails_before_any_run_leaves_the_folder_free(tmp_path, made):
    with pytest.raises(NotImplementedError, match="must define plan"):
        js.sweep(STUDY | {"learner": js.Learner}, tmp_path)
    js.sweep(STUDY, tmp_path)
    assert_finished(tmp_path)


def test_two_processes_with_two_devices_each_give_the_results_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    words = [
        *command(tmp_path, sys.executable, "-m", "jaxstruct"),
        "--coordinator",
        address,
        "--processes",
        "2",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*words, "--process-id", i], env=env, **pipes) for i in "01"]
    try:
        (table, bar), (silence, _) = (process.communicate(timeout=240) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], bar
    assert ("Final regret" in table, silence) == (True, "")
    assert "41/41" in bar  # half of the runs
    assert_finished(tmp_path / "out")


def test_the_parallel_schedule_is_sharded_over_devices():
    script = """
import jax, numpy as np
from jaxstruct import bandits
from jaxstruct._bandits.simulate import make_job, work_for
from jaxstruct._core import batch
batch._ACCELERATOR_LANES = 2
job = make_job(jax.random.key(0), bandits.gaussian([0, 1]), bandits.ucb(), 99, 1)
work = work_for(job, "parallel")
sharded = batch.Batch(work, 7)
assert len(jax.tree.leaves(sharded._program.output_shardings)[0].device_set) == 3
with jax.default_device(jax.devices()[1]):
    alone = batch.Batch(work, 7).run()
np.testing.assert_allclose(sharded.run().regret, alone.regret, atol=1e-4)
assert len(np.unique(alone.regret)) == 7
"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
