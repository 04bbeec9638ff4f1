"""Standard environments. With `bernoulli=True`, rewards are 0 or 1 with the same means."""

from jaxstruct._mdp.envs.gym import from_gymnasium
from jaxstruct._mdp.envs.standard import (
    four_room,
    grid_world,
    hard_mdp,
    random_mdp,
    river_swim,
    two_room,
)

__all__ = [
    "four_room",
    "from_gymnasium",
    "grid_world",
    "hard_mdp",
    "random_mdp",
    "river_swim",
    "two_room",
]
