import json

import numpy as np
import pytest

import jaxstruct as js
from jaxstruct import bandits
from tests.bandits.test_bandits import HORIZON, play


def test_the_command_is_the_librarys_and_stores_the_bounds(cli, tmp_path):
    words = ["bandit", "ucb", "--means", "0.1,0.9,0.5", "--horizon", HORIZON, "--runs", 5]
    (row,) = json.loads(cli(*words, "--json", "--bounds", "--out", tmp_path).out)["summary"]
    run, data = play(bandits.gaussian([0.1, 0.9, 0.5]), runs=5), js.load_results(tmp_path)
    assert row["mean"] == pytest.approx(run.regret[:, -1].mean())
    np.testing.assert_array_equal(data["pulls"][0], run.pulls)
    assert data["lower_bound"][0, -1] < row["mean"] < data["upper_bound"][0, -1]
    assert cli("bandit", "ucb", "--hard", 3, "--runs", 2).out.count("\nucb ") == 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("ubc", "did you mean ucb?"),
        ("ucb --rewards bernoulli --means 0.5,2", "means must be between 0 and 1"),
        ("uniform --delta 0", "delta must be"),
        ("ucb --hard 1", "--hard must be"),
        ("ucb --hard 3 --sigma 2", "sigma 1"),
        ("ucb --hard 30 --horizon 5", "horizon must be between 30"),
    ],
)
def test_bad_input_gets_one_line(refusal, words, cause):
    assert cause in refusal("bandit", *words.split())
