"""Multi-armed bandits (Asadi, 2022, Section 2.2), and the hard instances of Li (2020)."""

from jaxstruct._bandits.arms import adversary, bernoulli, gaussian, hard_family, hard_first
from jaxstruct._bandits.policies import Policy, ucb, uniform_exploration
from jaxstruct._bandits.simulate import simulate, simulate_many

__all__ = [
    "Policy",
    "adversary",
    "bernoulli",
    "gaussian",
    "hard_family",
    "hard_first",
    "simulate",
    "simulate_many",
    "ucb",
    "uniform_exploration",
]
