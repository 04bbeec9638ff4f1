"""A run that is stopped and resumed."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxstruct as js
from tests.helpers import KEY, SLOW_TO_COMPILE, assert_same

RIVER = js.envs.river_swim(4, bernoulli=True)


def without_state(run):
    return jax.tree.map(np.nan_to_num, dataclasses.replace(run, state=None))


@pytest.mark.parametrize(
    ("mdp", "learner", "options"),
    [
        (RIVER, js.ucrl2_l(), {"trace": True, "coverage": True, "relabel": True}),
        (js.episodic(js.envs.deep_sea(3), 3), js.q_learning(), {}),
        pytest.param(
            js.episodic(RIVER, 7), js.frontier(), {"schedule": "parallel"}, marks=SLOW_TO_COMPILE
        ),
    ],
)
def test_two_legs_equal_one_long_run(mdp, learner, options):
    def simulate(horizon, **more):
        return js.simulate_many(KEY, mdp, learner, horizon, runs=3, **options, **more)

    first = simulate(1001, checkpoints=[500], resumable=True)
    second = simulate(9000, checkpoints=[300, 4000], resume=first)
    assert_same(without_state(second), without_state(simulate(9000, checkpoints=[500, 1001, 4000])))


def test_a_state_passes_through_jit_and_is_refused_for_another_run():
    def go_on(state, key=KEY, mdp=RIVER, learner=js.ucrl2_l(), horizon=900):  # noqa: B008
        return js.simulate(key, mdp, learner, horizon, checkpoints=1, resume=state)

    first = js.simulate(KEY, RIVER, js.ucrl2_l(), 400, checkpoints=1, resumable=True)
    assert jax.jit(go_on)(first.state).regret[1] == go_on(first).regret[1] != first.regret[0]
    for change, cause in [
        ({"key": jax.random.key(1)}, "another key"),
        ({"mdp": js.envs.river_swim(4, left_reward=0.1, bernoulli=True)}, "another MDP"),
        ({"mdp": js.envs.river_swim(5)}, "another MDP, learner"),
        ({"horizon": 300}, "400 have been taken"),
        ({"state": without_state(first)}, "resumable=True"),
    ]:
        with pytest.raises(ValueError, match=cause):
            go_on(**{"state": first} | change)


def test_the_last_policy_and_classes_are_the_traces():
    runs = js.simulate_many(
        KEY,
        RIVER,
        js.ucrl2_l(),
        9000,
        runs=3,
        checkpoints=[500, 1001, 4000],
        trace=True,
        coverage=True,
        relabel=True,
    )
    last = np.arange(3), runs.episodes - 1
    assert_same((runs.policy, runs.classes), (runs.trace.policy[last], runs.trace.classes[last]))
    np.testing.assert_array_equal(runs.policy[0], js.solve(RIVER).policy)
