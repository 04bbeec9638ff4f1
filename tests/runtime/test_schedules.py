"""The sequential schedule is the plain one; the parallel one must give the same runs."""

import jax
import numpy as np
import pytest

import jaxstruct as js
from benchmarks.loop_count import count_iterations
from jaxstruct import colme
from jaxstruct._mdp.family import LEARNERS
from tests.helpers import (
    KEY,
    assert_same,
    assert_same_but_for_rounding,
    make_variant,
    random_arrays,
)

RIVER = js.envs.river_swim(4, ergodic=True)


class Wanderer(js.Learner):
    """A user's learner with memory, its own budgets and JAX's own random functions."""

    longest: int = 300

    def init(self, key, briefing):
        return jax.random.randint(key, (), 1, self.longest)

    def plan(self, key, length, counts):
        policy = jax.random.randint(key, (counts.n_states,), 0, counts.n_actions)
        zero = 0 * counts.visits
        budget = js.Budget(classes=zero, per_class=zero.ravel() + length, per_pair=counts.visits)
        return js.Plan(policy=policy, budget=budget), (7 * length + 1) % self.longest


def assert_schedules_agree(mdp, learner, horizon, **options):
    first, second = (
        js.simulate_many(KEY, mdp, learner, horizon, runs=6, schedule=schedule, **options)
        for schedule in ("sequential", "parallel")
    )
    assert_same_but_for_rounding(first, second)


def test_checkpoints_at_block_edges_and_every_record():
    record = {"coverage": True, "trace": True, "misclustering": True}
    assert_schedules_agree(
        RIVER, js.c_ucrl_classes(), 4000, checkpoints=[1, 128, 129, 700], **record
    )


@pytest.mark.parametrize(("states", "width"), [(12, 10), (200, 3)], ids=["wide", "long"])
def test_a_users_learner_with_bernoulli_rewards(states, width):
    arrays = random_arrays(np.random.default_rng(0), states, 3, width)
    mdp = js.MDP.from_arrays(*arrays, start=5, bernoulli=True)
    assert_schedules_agree(mdp, Wanderer(), 3000, relabel=states == 12)


def test_a_bad_lane_stops_alone(x64):
    def runs(delta):
        return js.simulate_many(KEY, RIVER, js.ucrl2_l(delta), 500, runs=2, schedule="parallel")

    batch = jax.vmap(runs)(np.array([0.1, 2.0]))
    np.testing.assert_array_equal(batch.status[:, 0], [0, js.Status.INVALID_PARAMETER])
    np.testing.assert_array_equal(batch.counts.visits.sum((2, 3)), [[500, 500], [0, 0]])


def test_the_parallel_schedule_takes_few_iterations():
    mdp = js.envs.river_swim(5)
    js.solve(mdp)
    run, iterations = count_iterations(
        lambda: js.simulate_many(KEY, mdp, js.ucrl2_l(), 50_000, runs=4, schedule="parallel")
    )
    assert 50_000 / 128 + run.episodes.max() < iterations.total() < 5000


@pytest.mark.parametrize("variant", ["aggressive", "b-colme"])
def test_colme(variant):
    population, algorithm = (
        colme.gaussian([0, 1], 0.5, n_agents=40),
        make_variant(variant, 0.5, 0.01),
    )
    first, second = (
        colme.simulate_many(KEY, population, algorithm, 200, runs=3, schedule=schedule)
        for schedule in ("sequential", "parallel")
    )
    np.testing.assert_allclose(first.estimates, second.estimates, atol=1e-6)
    assert_same(first.by_agent.conv, second.by_agent.conv)


def test_an_unknown_schedule_is_refused():
    with pytest.raises(ValueError, match="auto, sequential, parallel"):
        js.simulate_many(KEY, RIVER, js.ucrl2_l(), 10, runs=1, schedule="gpu")


def lowered_for_cuda(one_run):
    program = jax.jit(jax.vmap(one_run))
    return jax.export.export(program, platforms=["cuda"])(jax.random.split(KEY, 3)).mlir_module()


def assert_stays_on_the_device(text):
    assert "stablehlo.while" in text
    assert not any(
        word in text for word in ("callback", "custom_call", "infeed", "outfeed", "stablehlo.send")
    )


@pytest.mark.parametrize("name", LEARNERS)
def test_mdp_programs_lower_for_cuda(name):
    record = {"coverage": "ucrl" in name, "misclustering": True}
    text = lowered_for_cuda(lambda key: js.simulate(key, RIVER, LEARNERS[name](), 100, **record))
    assert_stays_on_the_device(text)
    assert "3x128x128x" in text  # the parallel schedule's budget test, over all lanes


@pytest.mark.parametrize("variant", ["rr", "aggressive", "oracle", "local", "b-colme", "c-colme"])
def test_colme_programs_lower_for_cuda(variant):
    population, algorithm = (
        colme.gaussian([0, 1], 0.5, n_agents=12),
        make_variant(variant, 0.5, 0.01),
    )
    assert_stays_on_the_device(
        lowered_for_cuda(
            lambda key: colme.simulate(key, population, algorithm, 100, class_time=True)
        )
    )


def test_bandit_programs_lower_for_cuda():
    bandit, policy = js.bandits.gaussian([0, 1]), js.bandits.ucb()
    assert_stays_on_the_device(
        lowered_for_cuda(lambda key: js.bandits.simulate(key, bandit, policy, 9))
    )
