"""Expands a study into its cells, each with its identity. All is built and checked before a run."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxstruct._core import InputError
from jaxstruct._core.devices import on_host
from jaxstruct._core.identity import identity, libraries
from jaxstruct._io import records
from jaxstruct._io.records import Record, Table
from jaxstruct._io.results import digest
from jaxstruct._io.store import Header, Index
from jaxstruct._runtime import Job, Simulator
from jaxstruct._runtime.batch import check_results
from jaxstruct._runtime.family import Cell
from jaxstruct._runtime.results import Variable, recorded_variables
from jaxstruct._runtime.times import CHECKPOINTS
from jaxstruct._study.description import Study
from jaxstruct._study.entries import Entry
from jaxstruct._study.points import Builder, Inputs, name_in_contents


class Case(NamedTuple):
    """A cell with what a study needs to run it and to store its runs."""

    cell: Cell
    header: Header
    simulator: Simulator  # with caches of its own for each program
    label: str
    variables: dict[str, Variable]  # the family's, and the user's measures

    @property
    def name(self) -> str:
        return self.header.identity


class _Program(NamedTuple):
    identity: str
    simulator: Simulator
    shapes: dict[str, tuple[int, ...]]  # of the user's measures, at one checkpoint


def with_times(job: Job, times: np.ndarray) -> Job:
    return jax.tree.map(lambda leaf: times if leaf is job.request.times else leaf, job)


class Expansion:
    """The `cases` of a study, in row-major order. Those with one name have the same runs."""

    def __init__(self, study: Study) -> None:
        self.study, self._family = study, study.family
        self._builder = builder = Builder(study)
        self.once = builder.once
        self._programs: dict[object, _Program] = {}
        combinations = records.combinations(study.record())
        self._refuse_too_many_runs(combinations)
        points = [builder.own_point(record) for record in combinations]
        self._used = {key for point in points for key in point.settings}
        keys = [repr((point.label, point.settings)) for point in points]
        distinct = dict(zip(keys, points, strict=True))
        with on_host():
            inputs = {key: builder.inputs(point) for key, point in distinct.items()}
            for one in inputs.values():
                with one.point.named_in_errors():
                    self._family.studies.check(one.settings, one.algorithm)
            made = {key: self._case(one) for key, one in inputs.items()}
        self.cases = [made[key] for key in keys]
        if len({case.cell.job.request.times.size for case in self.cases}) > 1:
            raise InputError("with several horizons, every checkpoint must be below the shortest")
        for name in study.measures:
            if len({case.variables[name].axes for case in self.cases}) > 1:
                raise InputError(f"the measure {name} must have as many axes in every setting")

    def _refuse_too_many_runs(self, combinations: list[Record]) -> None:
        """Check the size of the curves alone, since building every cell may take long."""
        variables = self._family.studies.variables.values()
        curves = sum(x.axes == ("time",) and not x.needs for x in variables)
        checkpoints = combinations[0]["checkpoints"]
        length = checkpoints if isinstance(checkpoints, int | float) else 1
        check_results(int(4 * curves * length * len(combinations) * self.study.most_runs))

    def index(self) -> Index:
        contents = {key: x for case in self.cases for key, x in case.header.contents.items()}
        return Index(libraries(), self.study.record(), [x.name for x in self.cases], contents)

    def warn_of_unused(self) -> None:
        self.study.warn_of_unused(self._used)

    def rebuilt(self, record: Record) -> Iterator[Case]:
        """Build a stored combination with today's code, if this study has its entries."""
        if records.family_in(record) is not self._family:
            return
        settings = self._family.settings.items()
        usual = {key: x.default for key, x in settings if x.default is not None}
        kind = self._family.kinds[0]
        names_env = self._family.environments is not None and kind in record
        envs = self._entries_like(kind, record) if names_env else [None]
        for env in envs:
            for algorithm in self._entries_like(self._family.subject, record):
                point = self._builder.point(env, algorithm, usual | record)
                try:
                    with on_host(), warnings.catch_warnings(action="ignore"):
                        case = self._case(self._builder.inputs(point))
                except Exception:  # a user's function may refuse old settings in any way
                    continue
                yield case

    def _entries_like(self, kind: str, record: Record) -> list[Entry]:
        """Return this study's entries that a stored one may be, with the stored options."""
        stored, own = Table.of(record[kind]), self.study.entries.get(kind, [])
        named = [x for x in own if x.name == stored.name]
        found = [x for x in named if x.label == stored.label]
        if not found:  # the same entry with other options, or under another label
            found = [x for x in named if x.origin == "catalog" or x.label.startswith(x.name)][:1]
        if (
            not found
            and kind == self._family.subject
            and stored.name not in self._family.algorithms
        ):
            # An object is named for its class, which a later version may have renamed.
            objects = [x for x in own if x.origin == "object"]
            found = [x for x in objects if x.label in (stored.label, x.name)]
        return [x._replace(label=stored.label, options=stored.options) for x in found]

    def _case(self, inputs: Inputs) -> Case:
        point, subject, contents = inputs.point, self._family.subject, dict(inputs.contents)

        def build(**more: object) -> object:
            built = inputs.algorithm(**more)
            name = name_in_contents(subject, point.algorithm, point.settings)
            contents[f"{name} {identity(inputs.told, more)} {libraries()}"] = identity(built)
            if point.algorithm.origin == "object":
                contents[f"{name} arrays"] = digest(built)
            return built

        with point.named_in_errors():
            cell = self._family.studies.cell(inputs.settings, build, self.once)
            # With the checkpoints apart, the states of a run have one identity at any horizon.
            # Their number is the default, so that most studies can run from this one trace.
            job = with_times(cell.job, np.ones(CHECKPOINTS, np.int32))
            program = self._program(job, "record" in point.settings)
        built_in = self._family.studies.variables
        recorded = recorded_variables(self._family.kinds, built_in, program.shapes)
        sizes = dict(cell.sizes)
        for measure, shape in program.shapes.items():
            sizes.update(zip(recorded[measure].axes[1:], shape, strict=True))
        given = job.environment if cell.unsolved is None else cell.unsolved
        run = identity(job._replace(environment=given), program=program.identity)
        name = f"{run}-{identity(cell.job.request.times)[:12]}"
        entries = {self._family.kinds[0]: point.env.record()} if point.env else {}
        record = {**entries, subject: point.algorithm.record(), **point.settings}
        return Case(
            cell._replace(sizes=sizes),
            Header(name, record, contents),
            program.simulator,
            point.label,
            {**built_in, **recorded},
        )

    def _program(self, job: Job, has_measures: bool) -> _Program:
        if (kind := job.signature()) not in self._programs:
            name, simulator = self._family.simulator.for_current_code(job)
            run = simulator.program(parallel=False)
            rows = jax.eval_shape(run, *job).recorded if has_measures else {}
            for measure, row in rows.items():
                if jax.dtypes.issubdtype(row.dtype, np.complexfloating):
                    raise InputError(f"the measure {measure} must be real, not {row.dtype}")
            shapes = {measure: row.shape[1:] for measure, row in rows.items()}
            self._programs[kind] = _Program(name, simulator, shapes)
        return self._programs[kind]
