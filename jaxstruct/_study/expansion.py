"""Expands a study into its cells, each with its identity. All is built and checked before a run."""

import contextlib
import functools
import json
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxstruct._core import InputError
from jaxstruct._core.devices import on_host
from jaxstruct._core.identity import identity, libraries
from jaxstruct._io import format1, records
from jaxstruct._io.edges import load_edges
from jaxstruct._io.records import Record, Table
from jaxstruct._io.results import digest
from jaxstruct._io.store import Header, Index
from jaxstruct._mdp.model import checked_mdp
from jaxstruct._runtime import Job, Simulator
from jaxstruct._runtime.batch import check_results
from jaxstruct._runtime.family import Cell, Once, Settings
from jaxstruct._runtime.results import Variable, recorded_variables
from jaxstruct._runtime.times import CHECKPOINTS
from jaxstruct._study.description import Study
from jaxstruct._study.entries import Entry
from jaxstruct._teams.types import unstacked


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


class _Point(NamedTuple):
    """One combination of a study, without the settings that it does not use."""

    env: Entry | None
    algorithm: Entry
    settings: Settings

    @property
    def label(self) -> str:
        return " on ".join(entry.label for entry in (self.algorithm, self.env) if entry)


class _Inputs(NamedTuple):
    settings: Settings  # with the MDP and the contents of any file in place of their names
    contents: dict[str, str]  # their hashes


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
        self.once: Once = functools.cache(operator.call)
        self._environments: dict[str, tuple[object, dict[str, str]]] = {}
        self._programs: dict[object, _Program] = {}
        self._entries = {(kind, x.label): x for kind, own in study.entries.items() for x in own}
        combinations = records.combinations(study.record())
        self._refuse_too_many_runs(combinations)
        points = [self._own_point(record) for record in combinations]
        self._used = {key for point in points for key in point.settings}
        keys = [repr((point.label, point.settings)) for point in points]
        distinct = dict(zip(keys, points, strict=True))
        with on_host():
            inputs = {key: self._inputs(point) for key, point in distinct.items()}
            for key, point in distinct.items():
                with _naming(point):
                    build = functools.partial(_build, point)
                    self._family.studies.check(inputs[key].settings, build)
            made = {key: self._case(point, inputs[key]) for key, point in distinct.items()}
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
        fixed, settings = self.study.fixed, self._family.settings.items()
        defaults = {key for key, x in settings if key in fixed and fixed[key] == x.default}
        labels = ", ".join(entry.label for entry in self.study.entries[self._family.subject])
        for key in sorted({*self.study.lists, *fixed} - defaults - self._used):
            warnings.warn(
                f"{key} (--{key.replace('_', '-')}) has no effect on {labels}", stacklevel=1
            )

    def rebuilt(self, record: Record) -> Iterator[Case]:
        """Build a stored combination with today's code, if this study has its entries."""
        if records.family_in(record) is not self._family:
            return
        settings = self._family.settings.items()
        usual = {key: x.default for key, x in settings if x.default is not None}
        envs = self._entries_like("env", record) if self._family.takes_mdp else [None]
        for env in envs:
            for algorithm in self._entries_like(self._family.subject, record):
                point = self._point(env, algorithm, usual | record)
                try:
                    with on_host(), warnings.catch_warnings(action="ignore"):
                        case = self._case(point, self._inputs(point))
                except Exception:  # a user's function may refuse old settings in any way
                    continue
                yield case

    def _entries_like(self, kind: str, record: Record) -> list[Entry]:
        """Return this study's entries that a stored one may be, with the stored options."""
        stored, own = Table.of(record[kind]), self.study.entries[kind]
        named = [x for x in own if x.name == stored.name]
        found = [x for x in named if x.label == stored.label]
        if not found:  # the same entry with other options, or under another label
            found = [x for x in named if x.origin == "catalog" or x.label.startswith(x.name)][:1]
        if not found and kind != "env" and stored.name not in self._family.algorithms:
            # An object is named for its class, which a later version may have renamed.
            objects = [x for x in own if x.origin == "object"]
            found = [x for x in objects if x.label in (stored.label, x.name)]
        return [x._replace(label=stored.label, options=stored.options) for x in found]

    def _own_point(self, record: Record) -> _Point:
        entries = {x: self._entries[x, Table.of(record[x]).label] for x in self._family.kinds}
        return self._point(entries.get("env"), entries[self._family.subject], record)

    def _point(self, env: Entry | None, algorithm: Entry, record: Record) -> _Point:
        own = algorithm.parameters()
        used = own.keys() - algorithm.options.keys()
        used |= {key for key, x in self._family.settings.items() if x.needs in (None, *own)}
        used |= env.parameters().keys() if env else set()
        return _Point(env, algorithm, {key: x for key, x in record.items() if key in used})

    def _inputs(self, point: _Point) -> _Inputs:
        settings, contents = dict(point.settings), dict[str, str]()
        if point.env:
            settings["env"], contents = self._environment(point.env, point.settings)
        if "edges" in self._family.settings and "edges" in settings:
            settings["edges"] = None
            if file := point.algorithm.options.get("edges", point.settings["edges"]):
                encoding = str(settings["encoding"]) if "encoding" in settings else None
                settings["edges"] = self.once(load_edges, self.study.folder / str(file), encoding)
                contents = contents | {f"edges {file}": digest(settings["edges"])}
        if isinstance(named := settings.get("record"), dict):
            settings["record"] = measures = {name: self.study.measures[name] for name in named}
            hashes = {f"measure {name}\n{libraries()}": identity(x) for name, x in measures.items()}
            contents = contents | hashes
        return _Inputs(settings, contents)

    def _environment(self, env: Entry, settings: Settings) -> tuple[object, dict[str, str]]:
        """Return an MDP or a function from a key to one, and its hashes."""
        options, is_fresh = env.arguments(settings), bool(settings.get("fresh_env"))
        key = repr((id(env.function), env.label, env.options, options, is_fresh))
        if key not in self._environments:
            name = _name_in_contents("env", env, settings) + " fresh" * is_fresh
            if is_fresh:
                draw = _drawing(env, options)
                built: object = draw
                example = draw(jax.random.key(0))
                own = identity(jax.make_jaxpr(draw)(jax.random.key(0)))
            else:
                built = example = env.build(options)
                own = identity(built)
            takes_stacks = self._family.studies.takes_stacks
            mdps = unstacked(example) if takes_stacks else [checked_mdp(example)]
            contents = format1.mdp_hashes(name, mdps) | {f"{name} {libraries()}": own}
            self._environments[key] = built, contents
        return self._environments[key]

    def _case(self, point: _Point, inputs: _Inputs) -> Case:
        subject, contents = self._family.subject, dict(inputs.contents)

        def build(**more: object) -> object:
            built = _build(point, **more)
            name = _name_in_contents(subject, point.algorithm, point.settings)
            contents[f"{name} {identity(more)} {libraries()}"] = identity(built)
            if point.algorithm.origin == "object":
                contents[f"{name} arrays"] = digest(built)
            return built

        with _naming(point):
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
        entries = {"env": point.env.record()} if point.env else {}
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


def _build(point: _Point, **more: object) -> object:
    return point.algorithm.build(point.settings | point.algorithm.options | more)


def _name_in_contents(kind: str, entry: Entry, settings: Settings) -> str:
    """Name an entry by its label, and by the settings of the study that change it."""
    defaults, given = entry.parameters(), entry.arguments(settings)
    changed = {
        key: x
        for key, x in given.items()
        if key not in entry.options and identity(x) != identity(defaults[key])
    }
    return f"{kind} {entry.label}\n{json.dumps(changed, sort_keys=True)}"


@contextlib.contextmanager
def _naming(point: _Point) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        cause = str(error).removeprefix(f"{point.algorithm.label}: ")
        raise InputError(f"{point.label}: {cause}") from None


def _drawing(env: Entry, options: Settings) -> Callable[[jax.Array], object]:
    """Return the function from a key to an MDP of that entry."""
    if "env_seed" not in env.parameters():
        raise InputError(
            f"fresh_env needs a random environment, such as garnet-20x3, not {env.label}"
        )
    return lambda key: env.build(options | {"env_seed": key})
