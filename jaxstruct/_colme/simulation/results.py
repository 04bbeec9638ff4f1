"""What a run of mean estimation returns."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import ClassVar

import numpy as np
from jax import Array

from jaxstruct._core import InputError, PyTree
from jaxstruct._runtime.results import Results, Variable


class Measures(PyTree):
    """Means over a group of agents: everyone, each class, or each agent alone.

    `...` below is no axis, the class or the agent. Steps count from 1, and an agent that has not
    settled by the horizon H counts as H + 1.

    Attributes:
        error: [..., checkpoints] the distance from an estimate to the mean of the agent's true
            class, Euclidean for vectors. Agents that have no estimate are left out.
        precision: [..., checkpoints] the share of its estimated class that is in its true class.
        conv: [..., epsilons] one more than the last step with an error above ε.
        unsettled: [..., epsilons] the share of agents still above ε at the horizon.
        class_time: [...] one more than the last step with a wrong class; None unless requested.
    """

    error: Array
    precision: Array
    conv: Array
    unsettled: Array
    class_time: Array | None


AXES = {"error": "time", "precision": "time", "conv": "epsilon", "unsettled": "epsilon"}


def _measure(group: str, name: str) -> Callable[["Run"], Array | None]:
    return lambda run: getattr(getattr(run, group), name, None)


def _conv_sd(run: "Run") -> Array | None:
    return None if run.by_agent is None else run.by_agent.conv.std(1, dtype=float)


_VARIABLES = {
    **{x: Variable(_measure("overall", x), (AXES[x],)) for x in AXES},
    **{f"class_{x}": Variable(_measure("by_class", x), ("class", AXES[x])) for x in AXES},
    "conv_sd": Variable(_conv_sd, ("epsilon",), float),
    "class_size": Variable(attrgetter("class_sizes"), ("class",), np.int32),
    "messages": Variable(attrgetter("messages")),
}


class Run(Results):
    """The result of `simulate`. All from `means` on is None if the means are unknown.

    Attributes:
        times: [checkpoints] step counts; the last is the horizon.
        estimates: [agent] or [agent, d], at the horizon.
        status: A `Status` value; unless OK, estimates and measures are NaN.
        messages: The number that an agent received, on average.
        held_out_error: Only under that measure of `expected`; otherwise None.
        epsilons: [epsilons] the errors ε of `conv` and `unsettled`.
        recorded: For each name in `record`, a row for each checkpoint.
        means: [agent] this run's true means.
        class_means: [class] the distinct means.
        class_sizes: [class]. An empty class has 0 for every measure.
        overall: The measures over all agents.
        by_class: The measures over the agents of each mean.
        by_agent: Each agent's measures, with the horizon as the only checkpoint.
    """

    times: Array
    estimates: Array
    status: Array
    messages: Array | None = None
    held_out_error: Array | None = None
    epsilons: Array | None = None
    recorded: dict[str, Array] | None = None
    means: Array | None = None
    class_means: Array | None = None
    class_sizes: Array | None = None
    overall: Measures | None = None
    by_class: Measures | None = None
    by_agent: Measures | None = None

    kinds: ClassVar[tuple[str, ...]] = ("variant",)
    variables: ClassVar[Mapping[str, Variable]] = _VARIABLES

    def _coordinates(self) -> dict[str, list[float]]:
        if self.overall is None or self.epsilons is None:
            return {}
        if (self.epsilons != self.epsilons[0]).any():
            raise InputError("these runs have different epsilons; convert each alone")
        return {"epsilon": [float(str(x)) for x in self.epsilons[0]]}  # float32's 0.1 is 0.1
