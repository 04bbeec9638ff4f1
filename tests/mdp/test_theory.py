import math

import jax
import numpy as np
import pytest

import jaxstruct as js
from tests.oracles import ucrl


@pytest.mark.parametrize("states", [1, 2, 25, 5000])
def test_radii_against_exact_integer_powers(states):
    n = np.array([0, 1, 7, 1000, 2 * 10**9])
    np.testing.assert_allclose(
        js.radii.transition(n, states, 0.05, 50), ucrl.beta(n, states, 0.001), rtol=2e-6
    )
    np.testing.assert_allclose(js.radii.reward(n, 0.05), ucrl.beta_reward(n, 0.05), rtol=2e-6)


def test_a_bad_delta_raises_or_gives_nan():
    for delta in (0, 1, -0.1, np.nan):
        with pytest.raises(ValueError, match="delta must be strictly between 0 and 1"):
            js.radii.reward(5, delta)
        assert np.isnan(jax.jit(js.radii.reward)(5, float(delta)))
    with pytest.raises(ValueError, match=r"rounds to 0\.0 in float32"):
        js.radii.reward(5, 1e-60)


def test_radii_cover_all_sample_sizes_at_once():
    rng, n = np.random.default_rng(0), np.arange(1, 1001)
    errors = abs((rng.random((1000, 1000)) < 0.5).cumsum(1) / n - 0.5)
    for error, radius, allowed in (
        (2 * errors, js.radii.transition(n, 2, 0.2), 0.2),
        (errors, js.radii.reward(n, 0.1), 0.2),  # β′ is one-sided
    ):
        assert 0 < (error > np.asarray(radius)).any(1).mean() <= allowed


def test_regret_bounds_by_hand():
    sizes = {"n_states": 10, "diameter": 3, "delta": 0.1}
    assert js.theory.ucrl2_regret_bound(1e4, n_actions=4, **sizes) == pytest.approx(
        34 * 3 * 10 * 200 * math.sqrt(math.log(1e5))
    )
    root = math.sqrt(4 * 8192 * (10 + math.log(4 * math.sqrt(8193) / 0.025)))
    assert jax.jit(lambda t: js.theory.c_ucrl_regret_bound(t, n_classes=4, **sizes))(
        8192
    ) == pytest.approx(60 * root + 3 * 4 * 14)
    assert js.theory.episode_bound(3, n_classes=100) == 3
    assert js.theory.sufficient_alpha(1000, 50) == 20


def test_the_sample_size_is_the_least_that_separates():
    gaps = np.array([2, 0.5, 0.1])
    sizes = {"n_states": 6, "n_actions": 2, "delta": 0.12}
    for n, radius in (
        (js.theory.samples_to_separate(gaps, **sizes), lambda n: ucrl.beta(n, 6, 0.01)),
        (js.theory.samples_to_separate(0, gaps, **sizes), lambda n: ucrl.beta_reward(n, 0.01)),
    ):
        n = np.asarray(n, float)
        assert ((4 * radius(n) < gaps) & (gaps <= 4 * radius(n - 1))).all()
    assert js.theory.samples_to_separate(0, **sizes) == np.inf


def test_river_swim_is_separated_by_its_smallest_reward_gap():
    mdp = js.envs.river_swim(6)
    expected = js.theory.samples_to_separate(0, 0.005, n_states=6, n_actions=2, delta=0.05)
    assert js.theory.sample_size(mdp, delta=0.05) == expected
    assert jax.jit(lambda m: js.theory.sample_size(m, delta=0.05))(mdp) == pytest.approx(expected)


def test_a_studys_episodic_bound_takes_the_gaps_of_the_first_stage_alone():
    one_state = js.MDP.from_arrays([[[1], [1]]], [[1, 2]], reward_range=(0, 2))
    study = {"env": one_state, "learner": "random", "episode_length": 4, "horizon": 400, "runs": 1}
    bound = js.sweep(study, bounds=True, progress=False)["gap_bound"]
    # One gap, of half the range, at each of the four stages.
    np.testing.assert_allclose(bound[..., -1], 2 * 4**2 / 0.5 * math.log(400), rtol=1e-5)
