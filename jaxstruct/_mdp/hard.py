"""The two-state MDPs behind the lower bound of Osband and Van Roy (2016)."""

import math

import numpy as np

from jaxstruct._core import checks, limits
from jaxstruct._mdp.model import MDP


def hard_mdp(
    n_actions: int,
    horizon: float,
    *,
    best: int | None = 0,
    delta0: float = 0.25,
    delta1: float = 0.25,
) -> MDP:
    """Two states that pay 0 and 1, and one action that is slightly better at staying in the second.

    Every action leaves state 0 with probability `delta0`, and state 1 with `delta1`, except that
    `best` leaves it with `delta1` − ε. The gap is the one that is hardest at this horizon,
    ε = √(δ₁ A / (8 θ T)) with θ = δ₀ / (δ₀ + δ₁). `best=None` gives the instance with no gap.

    >>> hard_mdp(4, 1600).dense()[1, :2, 0].tolist() == [np.float32(0.2375), 0.25]
    True
    """
    actions = checks.whole_number("n_actions", n_actions, 2, limits.ENTRIES // 4)
    steps = checks.whole_number("horizon", horizon, 1, limits.HORIZON)
    checks.positive("delta1").scalar(delta1)
    checks.in_unit_interval("delta0").scalar(delta0)
    if delta1 > delta0:
        raise checks.InputError(f"delta1 must be at most delta0, {delta0}, not {delta1}")
    shortest = actions * (delta0 + delta1) / (8 * delta0 * delta1)
    if steps < shortest:
        raise checks.InputError(
            f"horizon must be at least {math.ceil(shortest):,}, or the gap would exceed delta1"
        )
    leave = np.repeat([[delta0], [delta1]], actions, 1).astype(float)
    if best is not None:
        gap = delta1 * math.sqrt(shortest / steps)
        leave[1, checks.whole_number("best", best, 0, actions - 1)] -= gap
    moves = np.broadcast_to([[[1, 0]], [[0, 1]]], (2, actions, 2))
    return MDP.from_successors(moves, np.dstack([leave, 1 - leave]), moves[..., 1])
