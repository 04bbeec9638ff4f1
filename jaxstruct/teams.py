"""Teams: agents that learn MDPs together, and find out whom to trust."""

from jaxstruct._teams.simulate import simulate, simulate_many
from jaxstruct._teams.team import Run, population, team
from jaxstruct._teams.types import swapped

__all__ = ["simulate", "simulate_many", "Run", "swapped", "population", "team"]
