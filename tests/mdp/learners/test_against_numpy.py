"""Whole runs, episode by episode, against the NumPy learners fed the same random words."""

import jax
import numpy as np
import pytest

import jaxstruct as js
from tests.helpers import random_arrays
from tests.oracles import programs, ucrl
from tests.oracles.dice import EngineDice

HORIZON = 3000


def river():
    return js.envs.river_swim(5, ergodic=True)


def planted():
    return js.envs.random_mdp(jax.random.key(3), 5, 3, 4, bernoulli=True)


def wide():
    return js.MDP.from_arrays(*random_arrays(np.random.default_rng(0), 11, 2, 10))


CASES = [
    ("ucrl2", river, {"radius_scale": 0.1}),
    ("ucrl2_l", planted, {"delta": 0.3}),
    ("c_ucrl_known", river, {"classes": np.array([[0, 1]] * 5), "known_rewards": True}),
    ("c_ucrl_known", planted, {}),
    ("c_ucrl_classes", river, {}),
    ("c_ucrl", river, {}),
    ("c_ucrl", planted, {"weighted": True, "weighted_clustering": True, "nearest_first": True}),
    ("c_ucrl", wide, {"alpha": 2.0, "radius_scale": 0.3}),
]


@pytest.mark.parametrize(("name", "build", "options"), CASES)
def test_same_words_same_run(x64, name, build, options):
    mdp = build()
    transitions, rewards = np.asarray(mdp.dense()), np.asarray(mdp.rewards)
    gain = programs.optimal_gains(transitions, rewards)[0]
    for seed in range(3):
        key = jax.random.key(seed)
        run = js.simulate(key, mdp, getattr(js, name)(**options), HORIZON, trace=True)
        dice = EngineDice(key, mdp.successors.shape, clusters=name == "c_ucrl")
        expected = ucrl.run(
            name, transitions, rewards, 0, HORIZON, dice, bernoulli=mdp.bernoulli, **options
        )

        counts, run, episodes = run.counts.dense(), jax.device_get(run), int(run.episodes)
        np.testing.assert_array_equal(run.trace.start[:episodes], expected.starts)
        np.testing.assert_array_equal(run.trace.classes[:episodes], expected.partitions)
        np.testing.assert_array_equal(run.trace.policy[:episodes], expected.policies)
        np.testing.assert_allclose(run.trace.gain[:episodes], expected.gains, atol=1e-9)
        np.testing.assert_array_equal(counts, expected.counts)
        regret = np.cumsum(gain - np.array(expected.rewards))
        np.testing.assert_allclose(run.regret, regret[run.times - 1], atol=1e-4)
