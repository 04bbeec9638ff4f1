"""Confidence radii for MDPs with rewards in [0, 1]. Their arguments broadcast."""

from jaxstruct._mdp.radii import (
    jaksch_reward,
    jaksch_transition,
    reward,
    transition,
    weighted_transition,
)

__all__ = ["jaksch_reward", "jaksch_transition", "reward", "transition", "weighted_transition"]
