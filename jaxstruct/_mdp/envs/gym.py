"""MDPs from Gymnasium's toy-text environments."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxstruct._core import InputError, floats
from jaxstruct._mdp.envs.gym_wrappers import Wrapping, wrapping_of
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.tables import padded


class StateMap(NamedTuple):
    """The correspondence between an MDP's states and Gymnasium's observations."""

    observations: list[Any]  # by state
    states: dict[Any, int]  # by observation, if those are numbers


def from_gymnasium(env: Any, *, reachable_only: bool = True, return_states: bool = False) -> Any:
    """A toy-text environment, or its name, as one endless run.

    An outcome that terminates pays its reward and leads to a fresh draw from the initial
    distribution. Time limits are ignored. The run starts in the first likeliest initial state.
    `episodic` gives the task its endings back.

    Wrappers that map rewards, actions or observations are applied. Any other that could change a
    step is refused.

    Args:
        reachable_only: Drop the states that are then never occupied, such as FrozenLake's holes,
            and number the rest in order. False keeps Gymnasium's numbers; but an optimistic learner
            never stops looking for a way into such a state, and its regret is linear.
        return_states: Return also a map, whose `observations[state]` and `states[observation]`
            convert between our numbers and Gymnasium's.
    """
    from scipy.sparse import coo_array, csgraph

    env = _made(env)
    model = getattr(env, "unwrapped", env)
    size, plain = len(model.initial_state_distrib), [*range(len(model.P[0]))]
    paid = {x[2]: x[2] for state in range(size) for action in plain for x in model.P[state][action]}
    seen = wrapping_of(env, Wrapping(plain, [*range(size)], paid))
    order, actions = _order(seen.observations), len(seen.actions)
    initial, place = np.asarray(model.initial_state_distrib, float)[order], np.argsort(order)
    endings = [  # an ending leads to the state `size`
        (state, action, size if ends else place[following], chance, seen.rewards[reward])
        for state, own in enumerate(order)
        for action, taken in enumerate(seen.actions)
        for chance, following, reward, ends in model.P[own][taken]
        if chance
    ]
    restarts = [(state, initial[state]) for state in np.flatnonzero(initial)]
    endless = [
        (state, action, arrival, chance * share, reward)
        for state, action, following, chance, reward in endings
        for arrival, share in (restarts if following == size else [(following, 1)])
    ]
    kept, start = np.arange(size), int(initial.argmax())
    if reachable_only:
        state, _, arrival, chance, _ = zip(
            *endless, *((start, 0, x, 1, 0) for x, _ in restarts), strict=True
        )
        moves = coo_array((chance, (state, arrival)), (size, size)).tocsr()
        kept = np.sort(csgraph.breadth_first_order(moves, start, return_predecessors=False))
    endings += [(size, action, size, 1, 0) for action in range(actions)]
    twin = _mdp(endings, np.append(kept, size), actions, start)
    twin = dataclasses.replace(twin, initial=floats(np.append(initial[kept], 0)))
    mdp = dataclasses.replace(_mdp(endless, kept, actions, start), with_endings=twin)
    observations = [seen.observations[own] for own in order[kept]]
    states = {int(x): state for state, x in enumerate(observations) if _is_number(x)}
    return (mdp, StateMap(observations, states)) if return_states else mdp


def _mdp(outcomes: list[tuple], kept: np.ndarray, actions: int, start: int) -> MDP:
    """Build the MDP of the `kept` states from (state, action, arrival, chance, reward) outcomes."""
    state, action, arrival, chance, reward = map(np.array, zip(*outcomes, strict=True))
    used = np.isin(state, kept)
    pairs = np.searchsorted(kept, state[used]) * actions + action[used]
    columns = np.searchsorted(kept, arrival[used]), chance[used], reward[used]
    low, high = float(reward[used].min()), float(reward[used].max())
    successors, probabilities, rewards = padded(pairs, (kept.size, actions), *columns)
    first, bounds = np.searchsorted(kept, start), (low, high if high > low else low + 1)
    return MDP.from_successors(successors, probabilities, rewards, first, reward_range=bounds)


def _is_number(observation: Any) -> bool:
    return not (isinstance(observation, dict | tuple) or np.ndim(observation))


def _order(observations: list[Any]) -> np.ndarray:
    """Return the states in the order of what is observed in them, if that is a number."""
    return (
        np.argsort(observations)
        if all(map(_is_number, observations))
        else np.arange(len(observations))
    )


def _made(env: Any) -> Any:
    name = env if isinstance(env, str) else type(getattr(env, "unwrapped", env)).__name__
    if isinstance(env, str):
        try:
            import gymnasium
        except ImportError:
            raise InputError(f'{name} needs Gymnasium: install the extra, ".[gym]"') from None
        spelt = {known.lower(): known for known in gymnasium.registry}
        try:
            env = gymnasium.make(spelt.get(name.lower(), name))
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Gymnasium cannot make {name!r}: {error}") from None
    model = getattr(env, "unwrapped", env)
    if not (hasattr(model, "P") and hasattr(model, "initial_state_distrib")):
        raise InputError(
            f"{name} has no table of transitions (P and initial_state_distrib), "
            "as FrozenLake, CliffWalking and Taxi have"
        )
    if getattr(model, "fickle_passenger", False):
        raise InputError("a fickle passenger's moves are missing from Taxi's table of transitions")
    return env
