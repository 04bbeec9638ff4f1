"""What a run returns."""

import enum

from jax import Array

from jaxstruct._core.pytree import PyTree
from jaxstruct._mdp.counts import Counts


class Status(enum.IntEnum):
    """Why a run's regret is NaN. Outside `jit` and `vmap`, these raise `ValueError` instead."""

    OK = 0
    INVALID_MDP = 1
    INVALID_PARAMETER = 2
    GAIN_NOT_CONVERGED = 3
    GAIN_NOT_CONSTANT = 4
    INVALID_PLAN = 5


REASONS = {
    Status.INVALID_MDP: "the MDP is invalid; MDP.from_arrays names the state and action at fault",
    Status.INVALID_PARAMETER: "a parameter of the learner is out of range",
    Status.GAIN_NOT_CONVERGED: (
        "regret needs the optimal gain, and value iteration reached its cap without finding it: "
        "the MDP mixes too slowly"
    ),
    Status.GAIN_NOT_CONSTANT: (
        "regret is not defined here: the optimal gain differs between states reachable from the "
        "start, so one step can lose reward for ever"
    ),
    Status.INVALID_PLAN: "the learner's plan holds an action or a class label that is out of range",
}


class Trace(PyTree):
    """One row per episode. Rows past `Run.episodes` hold −1, or NaN for the gain.

    Attributes:
        start: [E] the number of steps taken before the episode.
        policy: [E, S].
        classes: [E, S, A] the learner's partition, numbered by first appearance.
        gain: [E] the optimistic gain, in the MDP's units.
    """

    start: Array
    policy: Array
    classes: Array
    gain: Array


class Run(PyTree):
    """The result of `simulate`, in the MDP's reward units. What was not requested is None.

    Attributes:
        times: [checkpoints] step counts; the last is the horizon.
        regret: [checkpoints] t·gain minus the rewards received.
        pseudo_regret: [checkpoints] the sum of the Bellman gaps of the actions taken.
        counts: The final count table.
        episodes: The number of episodes.
        cap_hits: The number of episodes whose planning stopped at its cap.
        status: A `Status` value.
        left_confidence_set: Whether some episode planned with a set that lacked the true MDP.
        misclustering_ratio: [checkpoints] of the episode that took the checkpoint's step.
        misclustering_bias: [checkpoints] likewise.
        trace: The episodes, one by one.
    """

    times: Array
    regret: Array
    pseudo_regret: Array
    counts: Counts
    episodes: Array
    cap_hits: Array
    status: Array
    left_confidence_set: Array | None = None
    misclustering_ratio: Array | None = None
    misclustering_bias: Array | None = None
    trace: Trace | None = None
