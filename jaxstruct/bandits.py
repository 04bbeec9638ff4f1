"""Multi-armed bandits (Asadi, 2022, Section 2.2), and the hard instances of Li (2020)."""

from jaxstruct._bandits.arms import adversary, bernoulli, gaussian, hard_family, hard_first
from jaxstruct._bandits.policies import Policy, ucb, uniform_exploration
from jaxstruct._bandits.simulate import Run, simulate, simulate_many
from jaxstruct._bandits.state import State

__all__ = [
    "gaussian", "bernoulli", "hard_first", "adversary", "hard_family",
    "Policy", "ucb", "uniform_exploration", "simulate", "simulate_many", "Run", "State",
]  # fmt: skip
