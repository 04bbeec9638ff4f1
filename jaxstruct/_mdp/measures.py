"""Performance measures of simulated runs in an MDP, after the slides of Li (2020).

The slides count episodes of a fixed length. Here a run never restarts, so a *step* is judged by
the long-run gain of the policy in force, from the state in which its episode began.

Each function takes the result of `simulate` or of `simulate_many`, in the MDP's reward units.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstruct._core import checks, rows
from jaxstruct._mdp import limits
from jaxstruct._mdp.engine.results import Run, Trace
from jaxstruct._mdp.episodes import refuse_episodic
from jaxstruct._mdp.model import MDP, centred, checked_mdp
from jaxstruct._mdp.solvers.average import solve
from jaxstruct._mdp.solvers.discounted import exact_discount, leak, solve_exactly

_SQUARINGS = 40


def mean_regret(run: Run) -> Array:
    """The mean over runs at each checkpoint, which estimates the expected regret."""
    return _regrets(run).mean(0)


def high_probability_regret(run: Run, delta: float) -> Array:
    """At each checkpoint, the least regret that at most a share δ of the runs exceed."""
    return _exceeded_by_few(_regrets(run), delta)


def _regrets(run: Run) -> Array:
    if not hasattr(run, "regret"):  # a bandit's run will do too
        raise checks.InputError(f"run must be a result of simulate, not a {type(run).__name__}")
    return jnp.atleast_2d(run.regret)


def _exceeded_by_few(values: Array, delta: float) -> Array:
    checks.DELTA.scalar(delta)
    return jnp.sort(values, axis=0)[
        -1 - min(math.floor(delta * len(values) + 1e-9), len(values) - 1)
    ]


@checks.typed
def discounted_regret(mdp: MDP, run: Run, discount: ArrayLike) -> Array:
    """Σ (u*(s_t) − u_t(s_t)) at the horizon, with u_t the learner's own discounted value.

    This is the last regret of Section 2.2.3 of Asadi (2022). It is estimated as Σ N(s, a) gap(s, a)
    / (1 − γ), with the discounted gaps. The two expectations differ by at most γ / (1 − γ)² times
    the largest gap, whatever the horizon.
    """
    if not checks.is_traced(discount) and np.any(np.asarray(discount) == 1):
        raise checks.InputError("discount must be below 1 for a discounted regret")
    solution = solve_exactly(checked_mdp(mdp), exact_discount(discount))  # of the endless run
    gaps = jnp.where(mdp.available, solution.gaps, 0)
    total = (run.counts.visits * gaps).sum((-2, -1)) / leak(exact_discount(discount))
    return jnp.where(solution.converged, total, jnp.nan)


def _whole_trace(run: Run) -> Trace:
    if run.trace is None:
        raise checks.InputError("this measure needs the episodes: simulate with trace=True")
    if (
        not checks.is_traced(run.episodes)
        and (most := np.max(run.episodes)) > run.trace.start.shape[-1]
    ):
        raise checks.InputError(f"the trace lacks later episodes: simulate with trace={most}")
    return run.trace


@checks.typed
def policy_gaps(mdp: MDP, run: Run) -> Array:
    """The optimal gain minus that of each episode's policy, as [..., E]; NaN past the last episode.

    A policy's gain is its mean reward 2⁴⁰ steps on, so multichain policies are right too.
    """
    mdp, trace = centred(checked_mdp(mdp)), _whole_trace(run)
    checks.within_limit("the number of states", mdp.n_states, limits.POLICY_STATES)
    refuse_episodic(mdp, "a policy's gain")
    shape = (*run.episodes.shape, *mdp.rewards.shape)
    checks.expect_shape("the run's counts", run.counts.visits, shape, "[..., S, A]")
    gains = _gains(
        mdp, trace.policy.reshape(-1, *trace.policy.shape[trace.state.ndim :]), trace.state.ravel()
    )
    return jnp.maximum(solve(mdp).gain - gains, 0).reshape(trace.state.shape)


@jax.jit
def _gains(mdp: MDP, policies: Array, states: Array) -> Array:
    def gain(policy: Array, state: Array) -> Array:
        shares = policy if policy.ndim == 2 else _as_probabilities(mdp, policy)
        moves = rows.densify(mdp.successors, mdp.probabilities * shares[..., None], mdp.n_states)

        def square(_: Array, chain: Array) -> Array:  # nothing is subtracted, so small chances last
            chain = jnp.matmul(chain, chain, precision="highest")
            return chain / chain.sum(1, keepdims=True)

        lazy = (moves.sum(1) + jnp.eye(mdp.n_states)) / 2  # has the same gain, and no period
        limit = lax.fori_loop(0, _SQUARINGS, square, lazy)
        return (limit[state] * (shares * jnp.where(mdp.available, mdp.rewards, 0)).sum(1)).sum()

    def unless_blank(row: tuple[Array, Array]) -> Array:
        return lax.cond(row[1] < 0, lambda: checks.floats(jnp.nan), functools.partial(gain, *row))

    return lax.map(unless_blank, (policies, states))


def _as_probabilities(mdp: MDP, actions: Array) -> Array:
    uniform = mdp.available / mdp.available.sum(1, keepdims=True)
    return jnp.where(actions[:, None] < 0, uniform, actions[:, None] == jnp.arange(mdp.n_actions))


@checks.typed
def mistakes(mdp: MDP, run: Run, epsilons: ArrayLike) -> Array:
    """N_ε, the number of steps taken under a policy whose gap exceeds ε, as [..., ε].

    Under `jit`, a run whose trace lacks later episodes gives −1.
    """
    epsilons = checks.positive("epsilons").check(epsilons).ravel()
    gaps, horizon = policy_gaps(mdp, run), run.times[..., -1:]
    starts = _whole_trace(run).start
    lengths = jnp.diff(jnp.where(starts < 0, horizon, starts), append=horizon)
    counts = jnp.where(gaps[..., None] > epsilons, lengths[..., None], 0).sum(-2)
    return jnp.where(run.episodes[..., None] > starts.shape[-1], -1, counts)


def pac_mistakes(counts: ArrayLike, delta: float) -> Array:
    """For each ε alone, the least count of `mistakes` that at most δ of the runs exceed."""
    return _exceeded_by_few(jnp.atleast_2d(checks.numbers("counts", counts)), delta)


def uniform_pac_mistakes(counts: ArrayLike, delta: float) -> Array:
    """A curve of `mistakes` over ε that at most δ of the runs exceed at any ε at all.

    It is the lowest curve of one quantile, the same at every ε, that does so.

    >>> counts = [[9, 0], [5, 5], [1, 1], [2, 2]]
    >>> pac_mistakes(counts, 0.25).tolist(), uniform_pac_mistakes(counts, 0.25).tolist()
    ([5, 2], [9, 5])
    """
    counts = jnp.atleast_2d(checks.numbers("counts", counts))
    ordered = jnp.sort(counts, axis=0)
    ranks = jax.vmap(jnp.searchsorted, 1, 1)(ordered, counts)
    return ordered[_exceeded_by_few(ranks.max(1), delta)]


@checks.typed
def certificates(run: Run) -> Array:
    """A bound on each episode's policy gap that the learner knows before it plays, as [..., E].

    It is the best gain in the confidence set minus the policy's worst gain there, after Dann et al.
    (2019). It holds whenever the set holds the true MDP. Simulate with `certificates=True`.
    It warns if the trace lacks later episodes.
    """
    if run.trace is None or run.trace.certificate is None:
        raise checks.InputError("this measure needs a run simulated with certificates=True")
    length = run.trace.start.shape[-1]
    checks.warn_if(
        (run.episodes > length).any(),
        f"the certificates cover only the first {length:,} episodes, which fill the trace; "
        "simulate with trace=n, where n is at least run.episodes",
    )
    return run.trace.certificate
