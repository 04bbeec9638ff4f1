"""Standard environments. With `bernoulli=True`, rewards are 0 or 1 with the same means."""

from jaxstruct._mdp.envs.benchmarks import deep_sea, garnet, six_arms
from jaxstruct._mdp.envs.gym import from_gymnasium
from jaxstruct._mdp.envs.operations import inventory, queue, tandem_queues
from jaxstruct._mdp.envs.standard import (
    four_room,
    grid_world,
    hard_mdp,
    random_mdp,
    river_swim,
    two_room,
)

__all__ = [
    "river_swim", "grid_world", "two_room", "four_room", "deep_sea", "six_arms",
    "random_mdp", "garnet", "hard_mdp", "queue", "tandem_queues", "inventory", "from_gymnasium",
]  # fmt: skip
