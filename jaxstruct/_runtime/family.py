"""The record that describes a family of problems to studies, gradients, reports and commands."""

import dataclasses
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from jaxstruct._core import checks, limits, names
from jaxstruct._runtime.simulator import Job, Simulator
from jaxstruct._runtime.times import CHECKPOINTS

Settings = dict[str, Any]  # one value for each key of a study
Build = Callable[..., Any]  # makes the algorithm; keyword arguments replace the settings
Once = Callable[..., Any]  # `once(function, *arguments)` is computed once for a whole study


class Setting(NamedTuple):
    """A key of a study. If it has `help`, the family's command has a flag for it."""

    default: Any
    help: str = ""
    limits: tuple[int, int] | None = None  # of a whole number
    needs: str | None = None  # it matters only to the algorithms that have this parameter
    kind: type | None = None  # of a setting whose default is None, which stored studies omit
    choices: tuple[str, ...] = ()  # if there are any, a value is a list of some of them
    is_listable: bool = False  # whether its flag takes several values, like 1,2,4

    @property
    def value_type(self) -> type:
        return self.kind or type(self.default)


def common_settings(*, horizon: int, runs: int) -> dict[str, Setting]:
    return {
        "horizon": Setting(horizon, "steps per run", (1, limits.HORIZON)),
        "runs": Setting(runs, "independent runs", (1, limits.RUNS)),
        "seed": Setting(0, "the seed of all runs", (0, limits.SEED)),
        "checkpoints": Setting(CHECKPOINTS),
    }


class Variable(NamedTuple):
    """An array that a study stores for each run."""

    read: Callable[[Any], Any]  # from the stacked results of several runs
    axes: tuple[str, ...] = ()
    dtype: Any = None  # by default, JAX's floats
    needs: str | None = None  # if so, it is stored only where a cell `records` this
    blank: int = 0  # what pads an array of integers


def at_horizon(curve: str) -> Callable[[Any], Any]:
    """The measure that is the last value of one of a run's curves."""
    return lambda run: attrgetter(curve)(run)[-1]


class Cell(NamedTuple):
    """One combination of a study's settings, ready to run."""

    job: Job
    sizes: Mapping[str, int] = {}  # of the variables' axes, other than time
    constants: Mapping[str, float] = {}  # stored numbers that are the same in every run
    records: frozenset[str] = frozenset()  # see `Variable.needs`


class Plot(NamedTuple):
    """A panel that shows one stored curve."""

    variable: str
    title: str = ""
    log: bool = False


class Search(NamedTuple):
    """The values of a parameter that the `sensitivity` and `tune` commands try by default."""

    grid: tuple[float, ...]
    start: float
    bounds: tuple[float, float]
    algorithms: tuple[str, ...] | None = None  # by default, all that have the parameter


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """Everything that the layers above need to know about one family of problems."""

    name: str
    command: str  # compares its algorithms
    purpose: str  # describes that command
    subject: str  # the key of a study that lists the algorithms
    algorithms: Mapping[str, Callable[..., Any]]  # their parameters are keys of a study too
    settings: Mapping[str, Setting]  # the other keys
    flags: Mapping[checks.Domain, str]  # the parameters that the command has flags for, with help

    revised: tuple[str, ...] = ()  # parameters whose default has changed, so studies record them
    takes_mdp: bool = False  # whether a study names MDPs under the key `env`
    takes_stacks: bool = False  # whether one of those may be a stack of MDPs
    environment_type: type  # by which `expected` finds the family
    environment: Callable[[Settings], Any]
    algorithm: Callable[[Settings, Any], Any] = lambda settings, built: (
        built
    )  # as `expected` takes it
    check: Callable[[Settings, Build], object] = lambda *_: None  # quick; precedes every `cell`
    cell: Callable[[Settings, Build, Once], Cell]
    simulator: Simulator
    bounds: Callable[[Job, Once], Mapping[str, np.ndarray]] | None = None  # curves over time

    variables: Mapping[str, Variable]
    coordinates: Mapping[str, list[float]] = dataclasses.field(default_factory=dict)
    reported: tuple[str, ...]  # the variables that summaries describe, the main one first
    table_columns: tuple[str, ...] = ()  # the other means that a printed table shows
    plots: tuple[Plot, ...]  # the panels that are drawn for each setting
    line_axis: str | None = None  # a setting whose values are drawn as lines, not as panels
    notes: Callable[[Any, list[str]], list[str]] = lambda data, algorithms: []  # below a table

    measures: Mapping[str, Callable[[Any], Any]]  # what `expected` averages, the default first
    censored: Mapping[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)  # shares
    measure_job: Callable[..., Job]  # of key, environment, algorithm, horizon, measure and epsilon
    gradient_settings: Settings  # of `sensitivity` and `tune`; None keeps the usual default
    searches: Mapping[str, Search]  # the parameters that those commands vary

    def defaults(self) -> Settings:
        """Return the default of each setting, and of each parameter of the built-in algorithms."""
        functions = reversed(list(self.algorithms.values()))
        found = {name: x for one in functions for name, x in names.parameters(one).items()}
        return found | {
            name: x.default
            for name, x in self.settings.items()
            if x.needs != name or name not in found
        }
