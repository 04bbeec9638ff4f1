"""What a run returns."""

from collections.abc import Mapping
from operator import attrgetter
from typing import ClassVar

import numpy as np
from jax import Array

from jaxstruct._core import PyTree, static
from jaxstruct._mdp.counts import Counts
from jaxstruct._mdp.engine.state import State
from jaxstruct._runtime.results import Results, Variable


class Trace(PyTree):
    """One row per episode. Rows past `Run.episodes` hold −1, or NaN for the gains.

    Attributes:
        start: [E] the number of steps taken before the episode.
        state: [E] the state in which it began.
        policy: [E, ...] as the learner gave it; −1 for a plan that always acts uniformly,
            where nothing restarts.
        classes: [E, S, A] the learner's partition, numbered by first appearance.
        gain: [E] the optimistic gain, in the MDP's units.
        lower: [E] with `certificates`, the least gain of the policy over the confidence set.
        upper: [E] likewise, the greatest gain of any policy.
        certificate: [E] likewise, `upper` less `lower`, taken before they are rounded.
    """

    start: Array
    state: Array
    policy: Array
    classes: Array
    gain: Array
    lower: Array | None = None
    upper: Array | None = None
    certificate: Array | None = None


class Snapshot(PyTree):
    """A run's state as version 0.2 stored it. Its pickles name this class."""

    time: Array
    stamp: Array  # a hash of the key and the MDP
    arrays: list[Array]
    curves: Array  # [checkpoints, curve]
    trace: Trace | None
    times: tuple[int, ...] = static(())  # the checkpoints


def _unsolved(run: "Run") -> Array | None:
    return None if run.time_to_solve is None else run.time_to_solve > run.times[:, -1]


REGRETS = ("regret", "pseudo_regret")
MISCLUSTERING = ("misclustering_ratio", "misclustering_bias")
DISCOUNTED = ("discounted_gaps", "large_gaps")
_VARIABLES = {
    **{name: Variable(attrgetter(name), ("time",)) for name in REGRETS},
    **{x: Variable(attrgetter(x), ("time",), needs="misclustering") for x in MISCLUSTERING},
    **{name: Variable(attrgetter(name), dtype=np.int32) for name in ("episodes", "cap_hits")},
    "left_confidence_set": Variable(attrgetter("left_confidence_set")),
    **{x: Variable(attrgetter(x), ("time",), needs="discount") for x in DISCOUNTED},
    "time_to_solve": Variable(attrgetter("time_to_solve"), needs="attempts"),
    "unsolved": Variable(_unsolved, needs="attempts"),
}


class Run(Results):
    """The result of `simulate`, in the MDP's reward units. What was not requested is None.

    Attributes:
        times: [checkpoints] step counts; the last is the horizon.
        regret: [checkpoints] t·gain minus the rewards received. In an episodic MDP, the best return
            from each episode's first state takes the place of the gain.
        pseudo_regret: [checkpoints] the sum of the Bellman gaps of the actions taken.
        counts: The final count table.
        episodes: The number of plans that were made; 0 for a `StepLearner`.
        cap_hits: The number of episodes whose planning stopped at its cap.
        status: A `Status` value.
        left_confidence_set: Whether some episode planned with a set that lacked the true MDP.
        misclustering_ratio: [checkpoints] of the episode that took the checkpoint's step.
        misclustering_bias: [checkpoints] likewise.
        trace: The episodes, one by one.
        discounted_gaps: [checkpoints] the sum of V*(s) − Q*(s, a) over the steps, at the discount.
        large_gaps: [checkpoints] the number of steps at which that gap exceeded `epsilon`.
        time_to_solve: In DeepSea, the steps until fewer than 90% of the attempts so far had missed
            the treasure; one more than the horizon if that never happened.
        policy: The last policy, in the form of a row of `Trace.policy`; None for a `StepLearner`.
        classes: [S, A] the last partition, likewise.
        recorded: The [checkpoints, ...] values of each function in `record`, by name.
        state: With `resumable=True`, the last `State`, which `resume=` or `advance` goes on from.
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
    discounted_gaps: Array | None = None
    large_gaps: Array | None = None
    time_to_solve: Array | None = None
    policy: Array | None = None
    classes: Array | None = None
    recorded: dict[str, Array] | None = None
    state: State | None = None

    kinds: ClassVar[tuple[str, ...]] = ("env", "learner")
    variables: ClassVar[Mapping[str, Variable]] = _VARIABLES
