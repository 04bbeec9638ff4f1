"""Performance measures of the runs that `simulate` and `simulate_many` return."""

from jaxstruct._mdp.measures import (
    certificates,
    discounted_regret,
    high_probability_regret,
    mean_regret,
    mistakes,
    pac_mistakes,
    policy_gaps,
    uniform_pac_mistakes,
)

__all__ = [
    "mean_regret", "high_probability_regret", "discounted_regret",
    "policy_gaps", "mistakes", "pac_mistakes", "uniform_pac_mistakes", "certificates",
]  # fmt: skip
