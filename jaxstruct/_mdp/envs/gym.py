"""MDPs from Gymnasium's toy-text environments."""

import dataclasses
from typing import Literal, NamedTuple, overload

import numpy as np

from jaxstruct._core import InputError, floats
from jaxstruct._mdp.envs.gym_tables import ENDED, Outcome, ToyText, check_against_steps, read_table
from jaxstruct._mdp.envs.gym_wrappers import Wrapping, wrapping_of
from jaxstruct._mdp.model import MDP, with_coordinates
from jaxstruct._mdp.tables import padded


class StateMap(NamedTuple):
    """The correspondence between an MDP's states and Gymnasium's observations."""

    observations: list[object]  # by state
    states: dict[int, int]  # by observation, if those are numbers


class _Move(NamedTuple):
    state: int
    action: int
    arrival: int
    chance: float
    reward: float


@overload
def from_gymnasium(env: object, *, reachable_only: bool = True, check: bool = True) -> MDP: ...
@overload
def from_gymnasium(
    env: object, *, reachable_only: bool = True, return_states: Literal[True], check: bool = True
) -> tuple[MDP, StateMap]: ...
def from_gymnasium(
    env: object, *, reachable_only: bool = True, return_states: bool = False, check: bool = True
) -> MDP | tuple[MDP, StateMap]:
    """The MDP of a Gymnasium toy-text environment, as one endless run.

    An outcome that terminates pays its reward, and leads straight to a fresh draw from the initial
    distribution. Time limits are ignored, and the run starts in the first likeliest initial state.
    `episodic` and `solve_discounted` give the task its endings back.

    An action that a state's row leaves out is unavailable. The spaces may start anywhere: our
    action 0 is `action_space.start`. The reward range is that of the states that are kept. The
    states of FrozenLake and CliffWalking have their row and column as coordinates.

    Wrappers that map rewards, discrete actions or observations are applied. One that has memory or
    chance, or that shows two states alike, is refused by name.

    Two of Gymnasium's own tasks need care:

    - Every step of CliffWalking pays −1, the last too, so in the endless run any policy that avoids
      the cliff is optimal. Simulating a task whose optimal policy never ends an episode gives a
      warning.
    - Taxi's restart has 300 successors. That costs `ucrl2` and `ucrl2_l` little, but other learners
      plan as if every row were that wide. Start them with 2 runs of 2,000 steps.

    Args:
        env: An environment with the tables `P` and `initial_state_distrib`, as FrozenLake,
            CliffWalking and Taxi have, or its name. A name needs the extra `gym`.
        reachable_only: Drop the states that the endless run never occupies, such as FrozenLake's
            holes, and number the rest in order. False keeps them; but an optimistic learner never
            stops looking for a way into such a state, so its regret is linear.
        return_states: Also return a map, whose `observations[state]` and `states[observation]`
            convert between our numbers and Gymnasium's.
        check: Compare the table with a copy of the environment, on 500 seeded resets and a walk of
            2,000 to 10,000 steps that seeks the pairs least tried. An outcome that the table lacks,
            or one that is far too frequent or too rare, is refused by name. A small error in a
            probability can pass, and so can any error in a pair that the walk misses.

    Returns:
        The MDP, or with `return_states` a tuple of the MDP and the map.
    """
    env = _made(env) if isinstance(env, str) else env
    if not isinstance(model := getattr(env, "unwrapped", env), ToyText):
        raise InputError(
            f"env, a {type(model).__name__}, has no table of transitions (P and "
            "initial_state_distrib), as FrozenLake, CliffWalking and Taxi have"
        )
    table = read_table(model)
    if check:
        check_against_steps(model, table)
    rows = [x for row in table.outcomes.values() for x in row.values()]
    paid = {outcome.reward: outcome.reward for row in rows for outcome, _ in row}
    seen = wrapping_of(env, Wrapping([*table.actions], [*table.states], paid))
    order, actions = _order(seen.observations), len(seen.actions)
    end = len(order)  # the state to which an ending leads
    ours = {table.states[own]: state for state, own in enumerate(order)}

    def move(state: int, action: int, outcome: Outcome, chance: float) -> _Move:
        arrival = end if outcome.arrival is ENDED else ours[outcome.arrival]
        return _Move(state, action, arrival, chance, seen.rewards[outcome.reward])

    moves = [
        move(ours[state], action, *listed)
        for state, row in table.outcomes.items()
        for action, taken in enumerate(seen.actions)
        for listed in row.get(taken, ())
    ]
    moves += [_Move(ours[x], 0, end, 1, 0) for x in table.states if x not in table.outcomes]
    initial = np.array([table.initial.get(state, 0) for state in ours])
    restarts, start = np.flatnonzero(initial).tolist(), int(initial.argmax())
    endless = [
        x._replace(arrival=arrival, chance=x.chance * (initial[arrival] if x.arrival == end else 1))
        for x in moves
        for arrival in (restarts if x.arrival == end else [x.arrival])
    ]
    kept = _reachable(endless, restarts, end) if reachable_only else np.arange(end)
    moves += [_Move(end, action, end, 1, 0) for action in range(actions)]
    task = _mdp(moves, np.append(kept, end), actions, start)
    task = dataclasses.replace(task, initial=floats(np.append(initial[kept], 0)))
    cells = _cells(model, order[kept], len(order))
    mdp = dataclasses.replace(
        with_coordinates(
            _mdp(endless, kept, actions, start), None if cells is None else cells[:-1]
        ),
        with_endings=with_coordinates(task, cells),
    )
    observations = [seen.observations[own] for own in order[kept]]
    states = {int(np.asarray(x)): state for state, x in enumerate(observations) if _is_number(x)}
    return (mdp, StateMap(observations, states)) if return_states else mdp


def _cells(model: ToyText, states: np.ndarray, size: int) -> np.ndarray | None:
    """Return the rows and columns of a grid's states, and then a place for the ending, far off."""
    shape = getattr(model, "shape", (getattr(model, "nrow", 0), getattr(model, "ncol", 0)))
    if np.shape(shape) != (2,) or np.prod(shape) != size:
        return None
    return np.vstack([np.transpose(np.unravel_index(states, shape)), [-size, -size]])


def _reachable(moves: list[_Move], starts: list[int], size: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph

    state, _, arrival, chance, _ = zip(*moves, strict=True)
    graph = coo_array((chance, np.array([state, arrival], np.int32)), (size, size))
    steps = csgraph.dijkstra(graph, indices=starts, min_only=True, unweighted=True)
    return np.flatnonzero(steps < np.inf)


def _mdp(moves: list[_Move], kept: np.ndarray, actions: int, start: int) -> MDP:
    """Build the MDP of the `kept` states, in which an action without a move is unavailable."""
    state, action, arrival, chance, reward = map(np.array, zip(*moves, strict=True))
    used = np.isin(state, kept)
    pairs = np.searchsorted(kept, state[used]) * actions + action[used]
    columns = np.searchsorted(kept, arrival[used]), chance[used], reward[used]
    low, high = float(reward[used].min()), float(reward[used].max())
    successors, probabilities, rewards = padded(pairs, (kept.size, actions), *columns)
    return MDP.from_successors(
        successors,
        probabilities,
        rewards,
        np.searchsorted(kept, start),
        reward_range=(low, high if high > low else low + 1),
        available=probabilities.any(-1),
    )


def _is_number(observation: object) -> bool:
    return not (isinstance(observation, dict | tuple) or np.asarray(observation).ndim)


def _order(observations: list[object]) -> np.ndarray:
    """Return the states in the order of what is observed in them, if that is a number."""
    if all(map(_is_number, observations)):
        return np.asarray(observations).argsort()
    return np.arange(len(observations))


def _made(name: str) -> object:
    try:
        import gymnasium
    except ImportError:
        raise InputError(f'{name} needs Gymnasium: install the extra, ".[gym]"') from None
    spelt = {known.lower(): known for known in gymnasium.registry}
    try:
        return gymnasium.make(spelt.get(name.lower(), name))
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium cannot make {name!r}: {error}") from None
