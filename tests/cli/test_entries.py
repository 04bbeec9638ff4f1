"""Every command takes the environments, algorithms and parameters that a study takes."""

import json

import numpy as np
import pytest

import jaxstruct as js
from tests.helpers import KEY, SLOW_TO_COMPILE

RIVER = '{name="riverswim-4", left_reward=0.3, label="rich"}'
CONTROL = '{name="ucrl2-l", radius_scale=0.2, label="control"}'
SMALL = ["--horizon", 2000, "--runs", 6]


def river(left_reward=0.3):
    return js.envs.river_swim(4, left_reward=left_reward)


def explored(state):
    return (state.counts.visits > 0).mean()


def unexplored(run):
    return 1 - run.recorded["explored"][-1]


def cautious(sigma, width=3.0):
    return js.colme.collaborative(sigma, radius_scale=width)


@pytest.fixture(scope="module")
def regret():
    runs = js.simulate_many(KEY, river(), js.ucrl2_l(radius_scale=0.2), 2000, runs=6)
    return pytest.approx(float(runs.regret[:, -1].mean()), rel=1e-5)


@pytest.mark.parametrize(
    "words",
    [
        [RIVER, CONTROL],
        [f"{__name__}:river", CONTROL],
        ["riverswim-4", "ucrl2-l", "--set", "left-reward=.3", "--set", "radius_scale=0.2"],
    ],
)
def test_regret(cli, regret, words):
    (found,) = json.loads(cli("regret", *words, *SMALL, "--json").out)["learners"].values()
    assert found["regret"] == regret


@SLOW_TO_COMPILE
def test_sensitivity_and_bench(cli, regret):
    words = ["sensitivity", RIVER, CONTROL, "--delta", 0.05, *SMALL, "--json"]
    assert json.loads(cli(*words).out)["grid"][0]["value"] == regret
    words = ["bench", CONTROL, "--env", RIVER, "--horizon", 2000, "--max-runs", 6, "--json"]
    found = json.loads(cli(*words).out)["learners"]["control"]["6"]
    assert (found["regret"], found["z"]) == (regret, None)


@SLOW_TO_COMPILE
def test_sensitivity_takes_your_own_measure_and_a_studys_settings(cli):
    words = ["sensitivity", "garnet-4x2", "ucrl2-l", "--delta", 0.05, "--horizon", 9, "--runs", 6]
    words += ["--set", "fresh_env=true", "--set", "relabel=true"]
    words += ["--record", f"{__name__}:explored", "--measure", f"{__name__}:unexplored"]
    (row,) = json.loads(cli(*words, "--json").out)["grid"]
    study = {"env": "garnet-4x2", "learner": "ucrl2-l", "horizon": 9, "runs": 6}
    study |= {"fresh_env": True, "relabel": True, "record": explored}
    share = js.sweep(study, progress=False)["explored"][..., -1].mean()
    assert row["value"] == pytest.approx(1 - float(share))


@pytest.mark.parametrize(
    "words", [[RIVER], [f"{__name__}:river"], ["riverswim-4", "--set", "left_reward=0.3"]]
)
def test_classes(cli, words):
    found = json.loads(cli("classes", *words, "--json").out)["classes"]
    assert pytest.approx(0.3) in [x["reward"] for x in found]


@SLOW_TO_COMPILE
def test_your_own_variant_on_your_own_samples(cli, tmp_path):
    samples = np.random.default_rng(0).normal([0, 0, 1], 1, (30, 3))
    np.savetxt(tmp_path / "a.csv", samples, delimiter=",", header="a,b,c")
    own = f"{__name__}:cautious"
    words = ["colme", own, '{name="restricted", radius_scale=0.1, label="bold"}', "--sigma", 1]
    found = json.loads(
        cli(*words, "--set", "width=0.1", "--data", tmp_path / "a.csv", "--json").out
    )
    assert found["variants"][own] == found["variants"]["bold"]
    assert found["variants"][own]["c"]["peers"] == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["regret", "riverswim-4", "{name=ucrl2}"], "is not valid TOML"),
        (["regret", "{label='a'}", "ucrl2"], "needs a name"),
        (["regret", "riverswim-4", "{name='ucrl2', delt=1}"], "did you mean delta"),
        (["regret", "riverswim-4", "ucrl2", "--set", "delta=0.1,0.2"], "takes one value"),
        (["regret", "riverswim-4", "ucrl2", "--set", "delta"], "must be like"),
        (["regret", "riverswim-4", "ucrl2", "--set", "delta=0.1", "--delta", 0.2], "given twice"),
        (["bandit", "ucb", "--set", "means=0.5"], "means"),
        (["classes", "riverswim-4", "--set", "slip=0.1"], "unknown option of riverswim-4"),
        (["tune", "four-room", "ucrl2", "--set", "env.slap=0.1"], "did you mean env.slip"),
        (["tune", "four-room", "ucrl2", "--population", "linear"], "does not apply"),
        (["colme", "--data", "a.csv", "--population", "linear"], "is for simulated agents"),
    ],
)
def test_bad_input_gets_one_line(refusal, words, cause):
    assert cause in refusal(*words)
