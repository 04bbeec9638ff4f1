"""One run of a bandit policy, or many.

A policy decides at every step, so a run is one loop over steps, with no episodes around it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstruct._bandits.arms import Bandit, checked_bandit
from jaxstruct._bandits.policies import Policy
from jaxstruct._core import Compensated, PyTree, checks, random
from jaxstruct._core.offsets import between
from jaxstruct._core.schedule import while_in_blocks
from jaxstruct._runtime import CHECKPOINTS, Checkpoints, Job, Simulator, Status, checkpoint_times
from jaxstruct._stats import laplace

_REWARDS, _ORDER = range(2)  # the children of a run's key
_WINDOW = 256  # steps whose random words are drawn at once


class _Request(NamedTuple):
    times: Array


class Run(PyTree):
    """The result of `simulate`.

    Attributes:
        times: [checkpoints] step counts; the last is the horizon.
        regret: [checkpoints] t times the best mean, minus the rewards received.
        pseudo_regret: [checkpoints] the sum of the gaps of the arms played.
        simple_regret: [checkpoints] the gap of the played arm with the best mean reward so far.
        pulls: [arm] plays by the horizon.
        reward_sums: [arm] total rewards by the horizon.
        status: A `Status` value.
    """

    times: Array
    regret: Array
    pseudo_regret: Array
    simple_regret: Array
    pulls: Array
    reward_sums: Array
    status: Array


def simulate(
    key: Array,
    bandit: Bandit,
    policy: Policy,
    horizon: float,
    *,
    checkpoints: Checkpoints = CHECKPOINTS,
) -> Run:
    """Play `policy` for `horizon` steps. `jit` and `vmap` work as for `jaxstruct.simulate`.

    Ties go by one random order of the arms, drawn for the run.
    """
    return SIMULATOR.run_one(make_job(key, bandit, policy, horizon, checkpoints))


def simulate_many(
    key: Array,
    bandit: Bandit,
    policy: Policy,
    horizon: float,
    *,
    runs: int,
    schedule: str = "auto",
    progress: Callable[[int], object] | None = None,
    checkpoints: Checkpoints = CHECKPOINTS,
) -> Run:
    """`simulate` for the keys `jax.random.fold_in(key, i)`, batched like `js.simulate_many`."""
    job = make_job(key, bandit, policy, horizon, checkpoints)
    return SIMULATOR.run_many(job, runs, schedule, progress)


def make_job(
    key: Array, bandit: Bandit, policy: Policy, horizon: float, checkpoints: Checkpoints
) -> Job:
    checks.expect_type("policy", policy, Policy, "like ucb()")
    request = _Request(checkpoint_times(checkpoints, horizon))
    if checked_bandit(bandit).offset and not (policy.shift_invariant or checks.is_traced(bandit)):
        checks.warn_if(
            np.any(np.spacing(abs(np.asarray(bandit.means))) > 1e-3 * np.asarray(bandit.sigma)),
            f"{type(policy).__name__} is shown means that are too large for their precision; "
            "enable jax_enable_x64, or set shift_invariant = True in its class",
        )
    return Job(random.as_key(key), bandit, policy, request)


class _Totals(NamedTuple):
    time: Array
    pulls: Array
    sums: Compensated

    def means(self) -> Array:
        return self.sums.high / laplace.samples(self.pulls)


def _run_once(key: Array, bandit: Bandit, policy: Policy, request: _Request) -> Run:
    times = request.times
    arms, reward_key = jnp.arange(bandit.means.size), random.child(key, _REWARDS)
    order = jnp.argsort(random.bits(random.child(key, _ORDER), arms, 0)[0])
    means, gaps = checks.floats(bandit.levels)[order], checks.floats(bandit.gaps)[order]

    def window(totals: _Totals, stop: Array) -> _Totals:
        first = totals.time
        words = random.bits(reward_key, first + jnp.arange(_WINDOW, dtype=jnp.int32), 0)[0]
        draws = words if bandit.sigma is None else checks.floats(random.normal(words, bandit.sigma))

        def step(totals: _Totals) -> _Totals:
            shown = totals.means()
            if bandit.offset and not policy.shift_invariant:
                shown = jnp.where(totals.pulls > 0, bandit.offset.added_to(shown), 0)
            scores = jnp.asarray(policy.scores(totals.pulls, shown, times[-1]))
            checks.expect_shape("a policy's scores", scores, arms.shape, "[arm]")
            played, draw = arms == scores.argmax(), draws[totals.time - first]
            rewards = random.bernoulli(draw, means) if bandit.sigma is None else means + draw
            sums = totals.sums.plus(jnp.where(played, rewards, 0))
            return _Totals(totals.time + 1, totals.pulls + played, sums)

        last = jnp.minimum(stop, first + _WINDOW)
        return while_in_blocks(lambda totals: totals.time < last, step, totals, block=64)

    def to_checkpoint(totals: _Totals, stop: Array) -> tuple[_Totals, Array]:
        totals = lax.while_loop(lambda now: now.time < stop, lambda now: window(now, stop), totals)
        noise = (totals.sums.high - totals.pulls * means + totals.sums.low).sum()
        pseudo_regret = (totals.pulls * gaps).sum()
        recommended = jnp.where(totals.pulls > 0, totals.means(), -jnp.inf).argmax()
        return totals, jnp.stack([pseudo_regret - noise, pseudo_regret, gaps[recommended]])

    start = _Totals(jnp.int32(0), jnp.zeros(arms.size, jnp.int32), Compensated.zeros(arms.size))
    end, curves = lax.scan(to_checkpoint, start, times)
    valid, back = bandit.is_valid() & policy.is_valid(), jnp.argsort(order)
    regret, pseudo_regret, simple_regret = jnp.where(valid, curves.T, jnp.nan)
    return Run(
        times=times,
        regret=regret,
        pseudo_regret=pseudo_regret,
        simple_regret=simple_regret,
        pulls=end.pulls[back],
        reward_sums=(end.sums.high + end.pulls * between(None, bandit.offset))[back],
        status=jnp.where(valid, jnp.int32(Status.OK), int(Status.INVALID_PARAMETER)),
    )


SIMULATOR = Simulator(
    _run_once,
    result_bytes=lambda job: 4 * (4 * job.request.times.size + 2 * job.environment.means.size),
    refusal="bandits.simulate cannot be differentiated: one run is a step function of its "
    "parameters; use jaxstruct.expected",
)
