"""The bounds of Asadi (2022), as printed. Those for MDPs assume rewards in [0, 1].

Arguments broadcast and may be traced; a bad traced one gives NaN.
"""

from jaxstruct._bandits.theory import simple_regret_bound, ucb_regret_bound
from jaxstruct._mdp.theory import (
    c_ucrl_regret_bound,
    episode_bound,
    sample_size,
    samples_to_separate,
    sufficient_alpha,
    ucrl2_regret_bound,
)

__all__ = [
    "ucb_regret_bound", "simple_regret_bound",
    "ucrl2_regret_bound", "c_ucrl_regret_bound", "episode_bound",
    "samples_to_separate", "sample_size", "sufficient_alpha",
]  # fmt: skip
