"""What is stored of each family's runs, and which regret bounds apply to them."""

import dataclasses
import functools
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstruct import lower_bounds, theory
from jaxstruct._app.cells import Cell, Variable
from jaxstruct._bandits import simulate as bandits
from jaxstruct._bandits.arms import Bandit
from jaxstruct._bandits.policies import UCB, Policy
from jaxstruct._colme import simulate as colme
from jaxstruct._core.checkpoints import Checkpoints
from jaxstruct._core.status import raise_for
from jaxstruct._engine import simulate as mdps
from jaxstruct._engine.request import check_learner, make_request
from jaxstruct._engine.truth import Truth, find_truth
from jaxstruct._learners import ucrl
from jaxstruct._learners.protocol import Learner
from jaxstruct._mdp.diameter import diameter, one_way_diameter
from jaxstruct._mdp.model import MDP
from jaxstruct._structure.classes import exact_classes


def _floats(read: Any, **axes: int) -> Variable:
    return Variable(
        axes, jnp.result_type(float), attrgetter(read) if isinstance(read, str) else read
    )


class Setting:
    """An MDP, and what is worked out about it once for all learners."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp

    @functools.cached_property
    def truth(self) -> Truth:
        truth = find_truth(self.mdp, with_classes=False)
        raise_for(truth.status)
        return truth

    @functools.cached_property
    def classes(self) -> jax.Array:
        return exact_classes(self.mdp)

    @functools.cached_property
    def diameters(self) -> tuple[float, float]:
        return float(diameter(self.mdp)), float(one_way_diameter(self.mdp))

    def cell(
        self,
        label: str,
        learner: Learner,
        schedule: str,
        *,
        seed: int,
        horizon: int,
        checkpoints: Checkpoints = 100,
        relabel: bool = False,
        misclustering: bool = False,
    ) -> Cell:
        check_learner(self.mdp, learner)
        request = make_request(self.mdp, horizon, checkpoints, True, misclustering)
        request, truth = dataclasses.replace(request, needs_set=False), self.truth
        if misclustering or "classes" in learner.told():
            truth = dataclasses.replace(truth, classes=self.classes)
        times = np.asarray(request.times)
        curves = ["regret", "pseudo_regret"]
        curves += ["misclustering_ratio", "misclustering_bias"] * misclustering
        variables = {name: _floats(name, time=times.size) for name in curves}
        variables |= {
            name: Variable({}, np.int32, attrgetter(name)) for name in ("episodes", "cap_hits")
        }
        variables["left_confidence_set"] = _floats(_left_set)
        work = mdps.work_for((jax.random.key(seed), truth, learner, request), relabel, schedule)
        bounds = functools.partial(self._bounds, learner, times)
        return Cell(label, work, times, variables, {"gain": float(truth.gain)}, bounds)

    def _bounds(self, learner: Any, times: np.ndarray) -> dict[str, np.ndarray]:
        (two_way, one_way), (states, actions) = self.diameters, self.mdp.rewards.shape
        found = {}
        if actions > 1 and 1 <= one_way < np.inf:
            found["lower_bound"] = lower_bounds.mdp_average_regret(
                times, n_actions=actions, delta0=1 / one_way, delta1=1 / one_way
            )
        kinds = {jax.tree.structure(f()): f for f in (ucrl.ucrl2, ucrl.ucrl2_l, ucrl.c_ucrl_known)}
        kind = kinds.get(jax.tree.structure(learner))
        if kind and two_way < np.inf and learner.radius_scale == 1 and learner.growth == 1:
            sizes: dict = {"n_states": states, "diameter": two_way}
            if kind is ucrl.ucrl2:
                found["upper_bound"] = theory.ucrl2_regret_bound(
                    times, n_actions=actions, delta=learner.delta, **sizes
                )
            elif learner.delta < 0.25:  # UCRL2-L is C-UCRL with one class per pair
                classes = states * actions if kind is ucrl.ucrl2_l else self.classes.max() + 1
                found["upper_bound"] = theory.c_ucrl_regret_bound(
                    times, n_classes=classes, delta=4 * learner.delta, **sizes
                )
        return {
            name: np.ptp(np.asarray(self.mdp.reward_range)) * np.asarray(x)
            for name, x in found.items()
        }


def _left_set(run: Any) -> np.ndarray:
    """NaN for a learner that has no confidence set."""
    return (
        np.full(len(run.status), np.nan)
        if run.left_confidence_set is None
        else run.left_confidence_set
    )


def colme_cell(label: str, job: colme.Job, schedule: str) -> Cell:
    _, population, _, request = job
    assert population.levels is not None
    times, classes = np.asarray(request.times), {"class": population.levels.size}
    curve, by_epsilon = {"time": times.size}, {"epsilon": request.epsilons.size}
    variables = {}
    for name in ("error", "precision", "conv", "unsettled"):
        last = curve if name in ("error", "precision") else by_epsilon
        variables[name] = _floats(f"overall.{name}", **last)
        variables[f"class_{name}"] = _floats(f"by_class.{name}", **classes, **last)
    variables["conv_sd"] = Variable(
        by_epsilon, float, lambda run: run.by_agent.conv.std(1, dtype=float)
    )
    variables["class_size"] = Variable(classes, np.int32, attrgetter("class_sizes"))
    return Cell(label, colme.work_for(job, schedule), times, variables, {})


def bandit_cell(label: str, job: bandits.Job, schedule: str) -> Cell:
    _, bandit, policy, times = job
    variables = {
        name: _floats(name, time=times.size)
        for name in ("regret", "pseudo_regret", "simple_regret")
    }
    variables["pulls"] = Variable({"arm": bandit.means.size}, np.int32, attrgetter("pulls"))
    bounds = functools.partial(_bandit_bounds, bandit, policy, np.asarray(times))
    return Cell(label, bandits.work_for(job, schedule), np.asarray(times), variables, {}, bounds)


def _bandit_bounds(bandit: Bandit, policy: Policy, times: np.ndarray) -> dict[str, np.ndarray]:
    arms, noise = bandit.means.size, 0.5 if bandit.sigma is None else bandit.sigma
    found = {"gap_bound": lower_bounds.bandit_gap_regret(times, bandit)}
    if arms > 1 and bandit.sigma is not None:
        found["lower_bound"] = noise * lower_bounds.bandit_average_regret(times, n_arms=arms)
    if isinstance(policy, UCB) and policy.delta is None and policy.sigma >= noise:
        # δ is tied to the horizon, so the one bound there is covers the earlier times too.
        at_horizon = theory.ucb_regret_bound(times[-1], gaps=bandit.gaps, sigma=policy.sigma)
        found["upper_bound"] = jnp.full(times.shape, at_horizon)
    return {name: np.asarray(curve) for name, curve in found.items()}
