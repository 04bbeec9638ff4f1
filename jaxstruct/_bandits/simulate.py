"""One run of a bandit policy, or many.

A policy decides at every step, so a run is one loop over steps, with no episodes around it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxstruct._bandits.arms import Bandit, one_bandit
from jaxstruct._bandits.policies import Policy
from jaxstruct._core import checks, laplace, limits, random
from jaxstruct._core.batch import Work, check_results, runs_together, seeded
from jaxstruct._core.checkpoints import Checkpoints, checkpoint_times
from jaxstruct._core.compensated import Compensated
from jaxstruct._core.lanes import lanewise
from jaxstruct._core.pytree import PyTree
from jaxstruct._core.status import Status, raise_for

_REWARDS, _ORDER = range(2)  # the children of a run's key
_WINDOW = 256  # steps whose random words are drawn at once

Job = tuple[Array, Bandit, Policy, Array]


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
    key: Array, bandit: Bandit, policy: Policy, horizon: float, *, checkpoints: Checkpoints = 100
) -> Run:
    """Play `policy` for `horizon` steps. `jit` and `vmap` work as for `jaxstruct.simulate`.

    Ties go by one random order of the arms, drawn for the run.
    """
    run = _run(*make_job(key, bandit, policy, horizon, checkpoints))
    raise_for(run.status)
    return run


def simulate_many(
    key: Array,
    bandit: Bandit,
    policy: Policy,
    horizon: float,
    *,
    runs: int,
    schedule: str = "auto",
    progress: Callable[[int], object] | None = None,
    checkpoints: Checkpoints = 100,
) -> Run:
    """`simulate` for the keys `jax.random.fold_in(key, i)`, batched like `js.simulate_many`."""
    runs = checks.whole_number("runs", runs, 1, limits.RUNS)
    job = make_job(key, bandit, policy, horizon, checkpoints)
    check_results(4 * runs * (4 * job[3].size + 2 * bandit.means.size))
    return work_for(job, schedule).run(runs, progress)


def make_job(
    key: Array, bandit: Bandit, policy: Policy, horizon: float, checkpoints: Checkpoints
) -> Job:
    if not isinstance(policy, Policy):
        raise checks.InputError(f"policy must be like ucb(), not a {type(policy).__name__}")
    steps = checks.whole_number("horizon", horizon, 1, limits.HORIZON)
    times = jnp.asarray(checkpoint_times(checkpoints, steps), jnp.int32)
    return random.as_key(key), one_bandit(bandit), policy, times


def work_for(job: Job, schedule: str) -> Work:
    together, working_bytes = runs_together(schedule), 64 * job[1].means.size + 8 * _WINDOW
    return Work(seeded(_run_once if together else _run), job, working_bytes, together)


class _Tally(NamedTuple):
    time: Array
    pulls: Array
    sums: Compensated

    def means(self) -> Array:
        return self.sums.high / laplace.samples(self.pulls)


def _run_once(key: Array, bandit: Bandit, policy: Policy, times: Array) -> Run:
    arms, reward_key = jnp.arange(bandit.means.size), random.child(key, _REWARDS)
    order = jnp.argsort(random.bits(random.child(key, _ORDER), arms, 0)[0])
    means, gaps = checks.floats(bandit.means)[order], checks.floats(bandit.gaps)[order]

    def window(tally: _Tally, stop: Array) -> _Tally:
        first = tally.time
        words = random.bits(reward_key, first + jnp.arange(_WINDOW, dtype=jnp.int32), 0)[0]
        draws = words if bandit.sigma is None else checks.floats(random.normal(words, bandit.sigma))

        def step(tally: _Tally) -> _Tally:
            scores = jnp.asarray(policy.scores(tally.pulls, tally.means(), times[-1]))
            checks.expect_shape("a policy's scores", scores, arms.shape, "[arm]")
            played, draw = arms == scores.argmax(), draws[tally.time - first]
            rewards = random.bernoulli(draw, means) if bandit.sigma is None else means + draw
            sums = tally.sums.plus(jnp.where(played, rewards, 0))
            return _Tally(tally.time + 1, tally.pulls + played, sums)

        last = jnp.minimum(stop, first + _WINDOW)
        return lax.while_loop(lambda tally: tally.time < last, step, tally)

    def to_checkpoint(tally: _Tally, stop: Array) -> tuple[_Tally, Array]:
        tally = lax.while_loop(lambda now: now.time < stop, lambda now: window(now, stop), tally)
        luck = (tally.sums.high - tally.pulls * means + tally.sums.low).sum()
        pseudo_regret = (tally.pulls * gaps).sum()
        favourite = jnp.where(tally.pulls > 0, tally.means(), -jnp.inf).argmax()
        return tally, jnp.stack([pseudo_regret - luck, pseudo_regret, gaps[favourite]])

    start = _Tally(jnp.int32(0), jnp.zeros(arms.size, jnp.int32), Compensated.zeros(arms.size))
    end, curves = lax.scan(to_checkpoint, start, times)
    valid, back = bandit.is_valid() & policy.is_valid(), jnp.argsort(order)
    regret, pseudo_regret, simple_regret = jnp.where(valid, curves.T, jnp.nan)
    return Run(
        times=times,
        regret=regret,
        pseudo_regret=pseudo_regret,
        simple_regret=simple_regret,
        pulls=end.pulls[back],
        reward_sums=end.sums.high[back],
        status=jnp.where(valid, jnp.int32(Status.OK), int(Status.INVALID_PARAMETER)),
    )


_run = lanewise(_run_once, "bandits.simulate cannot be differentiated: a run is a step function")
