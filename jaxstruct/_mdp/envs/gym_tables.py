"""Reads a Gymnasium environment's table of transitions, and checks it against the environment."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, SupportsFloat, TypeVar, runtime_checkable

from jaxstruct._core import InputError, checks
from jaxstruct._mdp.model import ROW_TOLERANCE

ENDED = None  # stands for the next state of an outcome that terminates
_RESETS, _STEPS_PER_PAIR, _FEWEST_STEPS, _MOST_STEPS, _LONGEST_EPISODE = 500, 20, 2000, 10_000, 1000
_DISCOUNT = 0.98  # of the novelty that the walk seeks
_SURPRISE = 25  # a right table gives a count as far from its mean with a chance below e⁻²⁵

T = TypeVar("T")
Listed = Mapping[int, T] | Sequence[T]


@runtime_checkable
class ToyText(Protocol):
    """An environment whose `P[state][action]` lists (chance, next state, reward, terminated)."""

    P: Listed[Listed[Sequence[tuple[float, int, float, bool]]]]
    initial_state_distrib: Sequence[float]


@runtime_checkable
class Steppable(Protocol):
    def reset(self, *, seed: int | None = None) -> tuple[int, object]: ...

    def step(self, action: int) -> tuple[int, SupportsFloat, bool, bool, object]: ...


class Outcome(NamedTuple):
    arrival: int | None
    reward: float

    def __str__(self) -> str:
        where = "an ending" if self.arrival is ENDED else f"state {self.arrival}"
        return f"{where} with reward {self.reward:.9g}"


class Table(NamedTuple):
    """An environment's table in its own numbers, without whatever has no chance."""

    states: range
    actions: range
    initial: dict[int, float]
    outcomes: dict[int, dict[int, list[tuple[Outcome, float]]]]  # by state and legal action


def read_table(env: ToyText) -> Table:
    initial = checks.numbers("initial_state_distrib", env.initial_state_distrib).ravel().tolist()
    first_state = int(getattr(getattr(env, "observation_space", None), "start", 0))
    first_action = int(getattr(space := getattr(env, "action_space", None), "start", 0))
    outcomes: dict[int, dict[int, list[tuple[Outcome, float]]]] = defaultdict(dict)
    for state, row in _numbered(env.P, first_state).items():
        for action, listed in _numbered(row, first_action).items():
            if any(len(outcome) != 4 for outcome in listed):
                raise InputError(
                    f"P[{state}][{action}] must list (probability, next state, reward, terminated)"
                )
            if len(listed):
                outcomes[state][action] = [
                    (Outcome(ENDED if ends else int(arrival), float(reward)), float(chance))
                    for chance, arrival, reward, ends in listed
                    if chance
                ]
    last_action = max((max(row) for row in outcomes.values()), default=first_action)
    states = range(first_state, first_state + len(initial))
    actions = range(
        first_action, first_action + getattr(space, "n", last_action + 1 - first_action)
    )
    starts = {state: chance for state, chance in zip(states, initial, strict=True) if chance}
    _check_entries(table := Table(states, actions, starts, dict(outcomes)))
    return table


def _numbered(entries: Listed[T], first: int) -> Mapping[int, T]:
    return entries if isinstance(entries, Mapping) else dict(enumerate(entries, first))


def _check_entries(table: Table) -> None:
    def check_row(name: str, row: Sequence[tuple[int | None, float]]) -> None:
        chances = [chance for _, chance in row]
        if not (abs(sum(chances) - 1) <= ROW_TOLERANCE and min(chances) > 0):
            raise InputError(f"{name} must hold probabilities that sum to 1, not {chances[:8]}")
        for state, _ in row:
            if state is not ENDED and state not in table.outcomes:
                raise InputError(f"{name} leads to state {state}, for which P lists no action")

    for state, row in table.outcomes.items():
        for action, listed in row.items():
            if int(state) not in table.states or int(action) not in table.actions:
                raise InputError(
                    f"P[{state}][{action}] is outside the states {table.states[0]} to "
                    f"{table.states[-1]} or the actions {table.actions[0]} to {table.actions[-1]}"
                )
            check_row(f"P[{state}][{action}]", [(x.arrival, chance) for x, chance in listed])
    check_row("initial_state_distrib", list(table.initial.items()))


def check_against_steps(env: ToyText, table: Table) -> None:
    """Refuse a table that seeded resets and steps of a copy contradict, if it can take any."""
    if not isinstance(env, Steppable) or env.step.__module__ == "gymnasium.core":
        return
    try:
        trial = copy.deepcopy(env)
        vars(trial)["render_mode"] = None
        starts = Counter([trial.reset(seed=0)[0], *(trial.reset()[0] for _ in range(_RESETS))])
        _compare("reset() gave state", starts, table.initial, "initial_state_distrib")
        for (state, action), seen in _walk(trial, table).items():
            chances: dict[Outcome, float] = defaultdict(float)
            for outcome, chance in table.outcomes[state][action]:
                chances[outcome] += chance
            _compare(f"step({action}) in state {state} gave", seen, chances, "P")
    except Exception as error:  # the environment's own code can raise anything
        cause = error if isinstance(error, InputError) else f"trying a copy raised {error!r}"
        raise InputError(
            f"the table of {type(env).__name__} failed its check: {cause}; pass check=False to use "
            "the table as it is"
        ) from error


def _walk(env: Steppable, table: Table) -> dict[tuple[int, int], Counter[Outcome]]:
    """Count each pair's outcomes on a walk that plans, by the table, to try the pairs least tried.

    A random walk would all but never reach the goal of the larger FrozenLake.
    """
    seen: dict[tuple[int, int], Counter[Outcome]] = defaultdict(Counter)
    novelty: dict[int | None, float] = defaultdict(lambda: 1 / (1 - _DISCOUNT), {ENDED: 0})

    def promise(state: int, action: int) -> float:
        ahead = sum(chance * novelty[x.arrival] for x, chance in table.outcomes[state][action])
        return 1 / (1 + seen[state, action].total()) + _DISCOUNT * ahead

    pairs, state = sum(map(len, table.outcomes.values())), ENDED
    for step in range(min(max(_STEPS_PER_PAIR * pairs, _FEWEST_STEPS), _MOST_STEPS)):
        if state is ENDED or step % _LONGEST_EPISODE == 0:
            if (state := env.reset()[0]) not in table.initial:
                raise InputError(
                    f"reset() gave state {state}, which initial_state_distrib rules out"
                )
            novelty[ENDED] = novelty[state]
        novelty[state], action = max((promise(state, x), x) for x in table.outcomes[state])
        arrival, reward, terminated, truncated, _ = env.step(action)
        found = Outcome(ENDED if terminated else arrival, float(reward))
        listed = [x for x, _ in table.outcomes[state][action]]
        alike = [x for x in listed if x.arrival == found.arrival and _is_close(x, found)]
        if not alike:
            raise InputError(
                f"step({action}) in state {state} gave {found}, but P lists only "
                f"{', '.join(map(str, listed[:8]))}"
            )
        seen[state, action][min(alike, key=lambda x: abs(x.reward - found.reward))] += 1
        state = ENDED if truncated else alike[0].arrival
    return seen


def _is_close(first: Outcome, second: Outcome) -> bool:
    return math.isclose(first.reward, second.reward, rel_tol=1e-6)  # one may be a float32


def _compare(event: str, seen: Counter[T], chances: Mapping[T, float], source: str) -> None:
    """Refuse a count that Chernoff's bound rules out."""
    from scipy.special import rel_entr

    total = seen.total()
    for outcome in sorted({**seen, **chances}, key=lambda x: chances.get(x, 0)):
        count, chance = seen[outcome], chances.get(outcome, 0)
        mean, rest = total * chance, total * max(1 - chance, ROW_TOLERANCE)
        if rel_entr([count, total - count], [mean, rest]).sum() > _SURPRISE:
            raise InputError(
                f"{event} {outcome} in {count} of {total} tries, but {source} gives that a "
                f"probability of {chance:.4g}"
            )
