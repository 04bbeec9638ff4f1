"""Multichain policy iteration (Howard, 1960; Puterman, 2014, Section 9.2)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxstruct._mdp.solvers.exact import elimination
from jaxstruct._mdp.solvers.exact.linear import Linear
from jaxstruct._mdp.solvers.exact.optimality import RESOLUTION, Equations
from jaxstruct._mdp.solvers.exact.problem import Problem, Values, rises

_SHORT = 12  # states; on a longer chain, an improvement may take many sweeps to spread
_JUMPS, _FEW = range(2, 100, 3), 0.1  # at these sweeps it is helped, if under this share changed
# Decimal operations for a member that double precision cannot solve, and for one that it solves
# only up to its floor. A million take a few seconds.
_RESCUE, _POLISH = 4_000_000, 100_000


class Outcome(NamedTuple):
    """The last policy of each member, and what it earns. NaN if it could not be evaluated."""

    policy: np.ndarray  # [N]
    gain: np.ndarray  # [N]
    bias: np.ndarray  # [N], 0 at one state of each recurrent class
    drift: np.ndarray  # [N, A] the gain that an action loses, or exactly 0
    advantage: np.ndarray  # [N, A]
    rises: np.ndarray  # [N, W] of the bias, along the policy's successor lists
    occupancy: np.ndarray  # [N] from the given starts, or 0
    sweeps: np.ndarray  # [member]
    converged: np.ndarray  # [member] whether the optimality equations were found to hold
    is_strict: np.ndarray  # [member] whether they hold with no floor


class _Evaluated(NamedTuple):
    policy: np.ndarray
    evaluator: Linear | elimination.Elimination
    values: Values
    is_sound: np.ndarray  # [N] whether the values of the state's member solve the equations


def optimise(problem: Problem, cap: int, starts: np.ndarray | None = None) -> Outcome:
    """Solve all members together in double precision, and then again any that needs more."""
    with np.errstate(all="ignore"):  # a poor policy's bias can overflow, and then fails its check
        best = problem.rewards.max(-1)
        is_best = best == problem.by_state(problem.by_member(best).max(1))
        first = problem.heading_for(is_best, problem.rewards.argmax(-1))
        outcome = _iterate(problem, first, Linear, cap, starts)
        for member in np.flatnonzero(~outcome.is_strict & (outcome.sweeps < cap)).tolist():
            own, used = problem.states_of(member), outcome.sweeps[member]
            budget = _POLISH if outcome.converged[member] else _RESCUE
            start = None if starts is None else starts[[member]] - own.start
            again = _in_decimals(
                problem.member(member), outcome.policy[own], cap - used, budget, start
            )
            if again is not None and again.converged[0] >= outcome.converged[member]:
                for whole, part in zip(
                    outcome, again._replace(sweeps=again.sweeps + used), strict=True
                ):
                    whole[member * len(part) : (member + 1) * len(part)] = part
    return outcome


def _in_decimals(
    problem: Problem, policy: np.ndarray, cap: int, budget: int, start: np.ndarray | None
) -> Outcome | None:
    if problem.successors.size > budget:
        return None
    evaluator = functools.partial(elimination.Elimination, budget=[budget])
    with elimination.precision_for(problem):
        try:
            return _iterate(
                problem, policy, evaluator, cap, start, elimination.in_decimals(problem)
            )
        except elimination.TooLarge:
            return None


def _iterate(
    problem: Problem,
    policy: np.ndarray,
    evaluator: Callable[[Problem], Linear | elimination.Elimination],
    cap: int,
    starts: np.ndarray | None,
    numbers: Problem | None = None,
) -> Outcome:
    """`numbers` is the problem in the arithmetic of the `evaluator`, if that is not floats."""
    numbers = numbers or problem

    def everywhere(holds: np.ndarray) -> np.ndarray:
        return np.asarray(problem.by_member(holds).all(1))

    def evaluate(policy: np.ndarray) -> _Evaluated:
        chain = numbers.following(policy)
        own = evaluator(chain)
        values = own.values()
        holds = Equations.of(chain, values, own.floor).are_equalities()
        return _Evaluated(policy, own, values, problem.by_state(everywhere(holds)))

    now, tried, sweeps = evaluate(policy), set(), np.ones(policy.size // problem.size, int)
    if not now.is_sound.all() and numbers is problem:  # two far goals make a very slow chain
        best = problem.by_state(problem.by_member(problem.rewards.max(-1)).argmax(1))
        single = problem.heading_for(np.arange(policy.size) % problem.size == best, policy)
        now = evaluate(np.where(now.is_sound, policy, single))
    for sweep in range(1, cap + 1):
        equations = Equations.of(numbers, now.values, now.evaluator.floor)
        better = np.where(now.is_sound, equations.improve(now.policy), now.policy)
        changed = better != now.policy
        if sweep == cap or not changed.any() or hash(better.tobytes()) in tried:
            break
        tried.add(hash(better.tobytes()))
        sweeps += ~everywhere(~changed)
        now = evaluate(better)
        is_slow = sweep in _JUMPS and changed.mean() < _FEW
        if problem.size > _SHORT and (is_slow or (changed & ~now.is_sound).any()):
            # Try sending every state towards those that improved, and keep that where it pays.
            trial = evaluate(problem.heading_for(problem.ahead_of(changed, better), better))
            if (wins := _wins(trial, now) & (trial.policy != better)).any():
                mixed = evaluate(np.where(wins, trial.policy, better))
                now = mixed if (mixed.is_sound >= now.is_sound).all() else now

    converged, strict = everywhere(now.is_sound & ~changed), Equations.of(numbers, now.values, 0)
    holds = strict.are_equalities()[np.arange(policy.size), now.policy]
    chain = numbers.following(now.policy)
    figures = {
        "gain": now.values.gain.sum(0),
        "bias": now.values.bias.sum(0),
        "drift": np.where(equations.keep_gain(), 0, equations.drift),
        "advantage": equations.advantage,
        "rises": rises(now.values.bias, chain.successors)[:, 0],
        "occupancy": np.zeros(policy.size) if starts is None else now.evaluator.occupancy(starts),
    }
    return Outcome(
        now.policy,
        **{
            name: np.where(now.is_sound, x.astype(float).T, np.nan).T for name, x in figures.items()
        },
        sweeps=sweeps,
        converged=converged,
        is_strict=converged & everywhere(holds & (strict.improve(now.policy) == now.policy)),
    )


def _wins(trial: _Evaluated, now: _Evaluated) -> np.ndarray:
    """Return [N] where the trial has the higher gain, or the same gain and the higher bias."""
    (gain, bias), (old_gain, old_bias) = ((x[0] for x in one.values) for one in (trial, now))
    same = abs(gain - old_gain) <= abs(gain) / RESOLUTION
    return trial.is_sound & (~now.is_sound | np.where(same, bias > old_bias, gain > old_gain))
