"""MDPs from Gymnasium's toy-text environments."""

from typing import Any

import numpy as np

from jaxstruct._core import InputError
from jaxstruct._mdp.envs.gym_wrappers import Wrapping, wrapping_of
from jaxstruct._mdp.model import MDP
from jaxstruct._mdp.tables import padded


def from_gymnasium(env: Any, *, reachable_only: bool = True) -> MDP:
    """A toy-text environment, or its name, as one endless run.

    An outcome that terminates pays its reward and leads to a fresh draw from the initial
    distribution. Time limits are ignored. The run starts in the first likeliest initial state.
    Wrappers that map rewards, actions or observations are applied. Any other that could change a
    step is refused.

    Args:
        reachable_only: Drop the states that are then never occupied, such as FrozenLake's holes,
            and number the rest in order. False keeps Gymnasium's numbers; but an optimistic learner
            never stops looking for a way into such a state, and its regret is linear.
    """
    from scipy.sparse import coo_array, csgraph

    env = _made(env)
    model = getattr(env, "unwrapped", env)
    initial = np.asarray(model.initial_state_distrib, float)
    starts, states = np.flatnonzero(initial), initial.size
    paid = {
        x[2]: x[2] for s in range(states) for a in range(len(model.P[0])) for x in model.P[s][a]
    }
    seen = wrapping_of(env, Wrapping([*range(len(model.P[0]))], [*range(states)], paid))
    actions, place = len(seen.actions), _places(seen.observations)
    outcomes = [
        (place[state], action, place[arrival], chance * share, seen.rewards[reward])
        for state in range(states)
        for action, taken in enumerate(seen.actions)
        for chance, following, reward, ends in model.P[state][taken]
        for arrival, share in (
            zip(starts, initial[starts], strict=True) if ends else [(following, 1)]
        )
        if chance
    ]
    state, action, arrival, chance, reward = map(np.array, zip(*outcomes, strict=True))
    kept, start = np.arange(states), place[initial.argmax()]
    if reachable_only:
        moves = coo_array((chance, (state, arrival)), (states, states)).tocsr()
        kept = np.sort(csgraph.breadth_first_order(moves, start, return_predecessors=False))
    used = np.isin(state, kept)
    pairs = np.searchsorted(kept, state[used]) * actions + action[used]
    columns = np.searchsorted(kept, arrival[used]), chance[used], reward[used]
    low, high = float(reward[used].min()), float(reward[used].max())
    successors, probabilities, rewards = padded(pairs, (kept.size, actions), *columns)
    first, bounds = np.searchsorted(kept, start), (low, high if high > low else low + 1)
    return MDP.from_successors(successors, probabilities, rewards, first, reward_range=bounds)


def _places(observations: list[Any]) -> np.ndarray:
    """Return each state's rank by what is observed in it, if that is a number."""
    if any(isinstance(seen, dict | tuple) or np.ndim(seen) for seen in observations):
        return np.arange(len(observations))
    return np.argsort(np.argsort(observations))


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
