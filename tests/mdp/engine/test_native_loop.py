"""The step loop is many times slower unless XLA:CPU compiles it into one native loop."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jaxstruct as js
from jaxstruct._mdp.engine import stepping
from tests.helpers import KEY, random_arrays

WIDE = js.MDP.from_arrays(*random_arrays(np.random.default_rng(0), 30, 2, 20))
RIVER = js.envs.river_swim(25, ergodic=True)


def is_native(mdp, acts_at_random=False):
    def advance(mdp, plan, stop):
        sampler = stepping.Sampler.of(mdp, acts_at_random)
        tables = stepping.begin_episode(sampler, plan, stepping.Totals.empty(sampler), mdp.start)
        return stepping.advance(KEY, sampler, *tables, stop)

    pairs = np.zeros(mdp.rewards.shape, np.int32)
    budget = js.Budget(classes=pairs, per_class=pairs.ravel(), per_pair=pairs)
    program = jax.jit(advance).lower(mdp, js.Plan(policy=pairs[:, 0], budget=budget), np.int32(9))
    return bool(
        re.search(r'xla_cpu_small_call="true".*/step_loop/while"', program.compile().as_text())
    )


@pytest.mark.parametrize(
    "mdp",
    [RIVER, dataclasses.replace(RIVER, bernoulli=True), js.envs.four_room(), WIDE],
    ids=["river", "bernoulli", "grid", "wide"],
)
def test_the_step_loop_is_native(mdp):
    assert is_native(mdp)


def test_so_is_that_of_random_play():
    assert is_native(RIVER, acts_at_random=True)


def test_a_loop_that_calls_python_is_not(monkeypatch):
    def with_callback(*arguments, outcome=stepping._outcome):
        entry = outcome(*arguments)
        return jax.pure_callback(lambda x: x, entry, entry)

    monkeypatch.setattr(stepping, "_outcome", with_callback)
    assert not is_native(RIVER)
