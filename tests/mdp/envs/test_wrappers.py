"""Gymnasium's wrappers are applied, or refused by name."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import jaxstruct as js


def lake():
    return gymnasium.make("FrozenLake-v1")


def table(env):
    mdp = js.envs.from_gymnasium(env, reachable_only=False)
    return np.asarray(mdp.dense()), np.asarray(mdp.rewards)


def test_maps_of_rewards_actions_and_observations_compose():
    env = wrappers.TransformReward(
        wrappers.TransformReward(lake(), lambda r: r + 1), lambda r: 2 * r
    )
    env = wrappers.TransformAction(env, lambda action: 3 - action, spaces.Discrete(3))
    env = wrappers.TransformObservation(env, lambda state: 15 - state, spaces.Discrete(16))
    (transitions, rewards), (plain, paid) = (
        table(wrappers.RecordEpisodeStatistics(env)),
        table(lake()),
    )
    np.testing.assert_allclose(transitions, plain[::-1, :0:-1, ::-1], atol=1e-7)
    np.testing.assert_allclose(rewards, 2 * paid[::-1, :0:-1] + 2, atol=1e-6)
    np.testing.assert_array_equal(table(wrappers.FlattenObservation(lake()))[0], plain)


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeReward,
        lambda env: wrappers.StickyAction(env, 0.01),
        lambda env: wrappers.TransformReward(env, lambda r: r + np.random.default_rng().random()),
        lambda env: wrappers.TransformObservation(env, lambda s: s // 2, spaces.Discrete(8)),
    ],
)
def test_what_no_table_can_hold_is_refused(wrap):
    env = wrap(lake())
    with pytest.raises(ValueError, match=f"the wrapper {type(env).__name__} "):
        js.envs.from_gymnasium(wrappers.OrderEnforcing(env))


def test_the_reward_range_ignores_dropped_states():
    env = lake()
    env.unwrapped.P[5][0] = [(1.0, 5, -100, True)]  # in a hole, where no run ever is
    assert js.envs.from_gymnasium(env).reward_range.tolist() == [0, 1]
