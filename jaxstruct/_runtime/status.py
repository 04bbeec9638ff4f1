"""The codes with which a traced run says why it failed, since it cannot raise."""

import enum

import numpy as np
from jax.typing import ArrayLike

from jaxstruct._core import checks


class Status(enum.IntEnum):
    """Why a run's results are NaN. Outside `jit` and `vmap`, these raise `ValueError` instead.

    Attributes:
        OK: Nothing failed. It is 0.
        INVALID_MDP: A row of probabilities, a reward or the start state is invalid.
        INVALID_PARAMETER: A parameter is out of range, such as δ outside (0, 1), α below 1 or a
            negative scale.
        GAIN_NOT_CONVERGED: `solve` could prove no policy optimal.
        GAIN_NOT_CONSTANT: The optimal gain differs between reachable states.
        INVALID_PLAN: A learner chose an unavailable action, or an action or a label out of range.
        INVALID_SAMPLES: A sample is infinite, or too large for the precision in use.
        INVALID_RESUME: The state is from a run with another key, MDP, learner, counts or options.
        INVALID_COUNTS: The counts to start from hold NaN, or have another reward range than the
            MDP.
    """

    OK = 0
    INVALID_MDP = 1
    INVALID_PARAMETER = 2
    GAIN_NOT_CONVERGED = 3
    GAIN_NOT_CONSTANT = 4
    INVALID_PLAN = 5
    INVALID_SAMPLES = 6
    INVALID_RESUME = 7
    INVALID_COUNTS = 8


_REASONS = {
    Status.INVALID_MDP: "the MDP is invalid; MDP.from_arrays names the state and action at fault",
    Status.INVALID_PARAMETER: "a parameter of the algorithm is out of range",
    Status.GAIN_NOT_CONVERGED: (
        "regret needs the optimal gain, and no policy could be proved optimal: the MDP mixes too "
        "slowly for its size"
    ),
    Status.GAIN_NOT_CONSTANT: (
        "regret is not defined here: the optimal gain differs between states reachable from the "
        "start, so one step can lose reward for ever"
    ),
    Status.INVALID_PLAN: (
        "the learner chose an action or a class label that is out of range, or an action that is "
        "unavailable"
    ),
    Status.INVALID_SAMPLES: (
        "a sample is infinite or a true mean is not finite; or a sample is too far from the others "
        "for the precision in use at this sigma, so enable jax_enable_x64"
    ),
    Status.INVALID_RESUME: "resume is from a run with another key, MDP, learner, counts or options",
    Status.INVALID_COUNTS: "the counts hold NaN, or have another reward_range than the MDP",
}


def raise_for(status: ArrayLike) -> None:
    """Raise for the first bad status, unless it is traced."""
    if not checks.is_traced(status) and (codes := np.asarray(status)).any():
        raise checks.InputError(_REASONS[Status(codes[codes != 0][0])])
