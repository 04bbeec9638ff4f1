import jax
import numpy as np
import pytest

import jaxstruct as js
from tests.helpers import KEY


def test_deep_sea():
    seas = [js.envs.deep_sea(5, jax.random.key(seed)) for seed in (0, 1)]
    assert (seas[0].n_states, js.solve(seas[0]).gain) == (15, pytest.approx(1 / 5))
    assert js.solve_episodic(seas[1], 5).value == 1
    assert (seas[0].successors != seas[1].successors).any()
    uniform = np.asarray(seas[0].dense()).mean(1)
    assert np.linalg.matrix_power(uniform, 4)[0, -1] == 2**-4


def test_six_arms():
    mdp = js.envs.six_arms()
    solution = js.solve(mdp)
    assert (solution.gain, solution.policy[0], solution.policy[6]) == (1, 5, 5)
    np.testing.assert_allclose(np.diag(mdp.dense()[0, :, 1:]), [1, 0.15, 0.1, 0.05, 0.03, 0.01])
    assert (mdp.rewards > 0).sum(1).tolist() == [0, 5, 1, 1, 1, 1, 1]


def test_garnet():
    mdp = js.envs.garnet(KEY, 5, 2000, 3)
    rows = np.asarray(mdp.dense())
    assert ((rows > 0).sum(-1) == 3).all()
    np.testing.assert_allclose(rows.mean(1), 0.2, atol=0.025)
    assert rows.max(-1).mean() == pytest.approx(11 / 18, abs=0.006)  # the longest of three pieces
    assert np.quantile(mdp.rewards, [0.1, 0.9]) == pytest.approx([0.1, 0.9], abs=0.015)
    with pytest.raises(ValueError, match="branching must be between 1 and 5"):
        js.envs.garnet(KEY, 5, 2, 6)
