"""Expands a study into its cells. Everything is built and checked here, before any run."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxstruct._core import InputError
from jaxstruct._io.edges import load_edges
from jaxstruct._io.records import TRACER
from jaxstruct._io.results import digest
from jaxstruct._mdp.model import checked_mdp, identity
from jaxstruct._runtime.family import Cell, Settings
from jaxstruct._study.description import Study
from jaxstruct._study.entries import Entry
from jaxstruct._study.fingerprints import fingerprint
from jaxstruct._study.programs import program_hash, tracer
from jaxstruct._teams.types import unstacked

_FILE_READERS = {"edges": load_edges}  # by the key that names the file


class Expansion:
    """The `cells` of a study in row-major order, their `labels` by `id`, and `digests`.

    Combinations that differ only in keys that they do not use share one cell. The digests are
    hashes of what the study's text does not determine, such as its files. A user's algorithm has
    its hash in `programs` too, its `cells_of`, and `simulators` of its own, by a cell's `id`.
    `contents` holds the same kinds of hash for each cell alone.
    """

    def __init__(self, study: Study) -> None:
        self.study, self._family = study, study.family
        self.once = functools.cache(lambda function, *args, **options: function(*args, **options))
        self._mdps: dict[str, Any] = {}
        self._inputs: dict[str, list[Any]] = {}
        self._hashes: dict[int, str] = {}  # of each MDP and file, by `id`
        self._algorithms: dict[str, list[Any]] = {}
        points = self._points()
        self._used = set().union(*points)
        distinct = {_identity(point): point for point in points}
        settings = {name: self._with_inputs(point) for name, point in distinct.items()}
        for name, point in distinct.items():
            with self._naming(point):
                self._family.studies.check(settings[name], functools.partial(self._build, point))
        made = {name: self._cell(point, settings[name]) for name, point in distinct.items()}
        self.cells = [made[_identity(point)] for point in points]
        self.contents = {
            id(made[name]): {
                key: self._hashes[id(own[key])]
                for key in ("env", *_FILE_READERS)
                if id(own.get(key)) in self._hashes
            }
            for name, own in settings.items()
        }
        self.labels = {id(made[name]): self._label(point) for name, point in distinct.items()}
        if len({cell.job.request.times.size for cell in self.cells}) > 1:
            raise InputError("with several horizons, every checkpoint must be below the shortest")

        self.digests = {label: digest(built) for label, built in self._inputs.items()}
        self.programs: dict[str, str] = {}
        self.simulators = {id(cell): self._family.simulator for cell in made.values()}
        self.cells_of: dict[str, list[Cell]] = {}
        for entry in study.axes[self._family.subject]:
            if entry.origin != "catalog":
                own = [x for x in distinct if distinct[x][self._family.subject] is entry]
                with self._naming(distinct[own[0]]):
                    self._identify(entry, [made[name] for name in own])

    def _identify(self, entry: Entry, cells: list[Cell]) -> None:
        """Hash a user's algorithm, and make sure that the program which was hashed is run."""
        name, simulator, hashes = (
            f"{self._family.subject} {entry.label}",
            self._family.simulator,
            {},
        )
        self.digests[name] = source = fingerprint(self._algorithms[entry.label], entry.code)
        for cell in cells:
            if (kind := cell.job.signature()[:-1]) not in hashes:
                hashes[kind] = program_hash(simulator, cell.job, source)
            self.simulators[id(cell)] = simulator.for_program(hashes[kind])
            own = cell.job.algorithm
            self.contents[id(cell)] |= {
                "source": fingerprint([own], entry.code),
                "program": digest(own, hashes[kind].encode()),
            }
        values = [cell.job.algorithm for cell in cells]
        self.programs |= {name: digest(values, str([*hashes.values()]).encode()), TRACER: tracer()}
        self.cells_of[name] = cells

    def _points(self) -> list[Settings]:
        axes, fixed = self.study.axes, self.study.fixed
        points = [
            fixed | dict(zip(axes, x, strict=True)) for x in itertools.product(*axes.values())
        ]
        points = [point | (point["env"].options if "env" in point else {}) for point in points]
        if np.ndim(count := fixed["checkpoints"]) == 0:  # every curve must have as many points
            shortest = min(point["horizon"] for point in points)
            points = [point | {"checkpoints": min(count, shortest)} for point in points]
        return [self._without_unused(point) for point in points]

    def warn_of_unused(self) -> None:
        subject, fixed = self._family.subject, self.study.fixed
        defaults = {
            key
            for key, x in self._family.settings.items()
            if key in fixed and fixed[key] == x.default
        }
        labels = ", ".join(entry.label for entry in self.study.axes[subject])
        for key in sorted({*self.study.axes, *fixed} - defaults - self._used):
            warnings.warn(
                f"{key} (--{key.replace('_', '-')}) has no effect on {labels}",
                stacklevel=1,
            )

    def _without_unused(self, point: Settings) -> Settings:
        entry = point[self._family.subject]
        own = entry.parameters()
        used = {"env", self._family.subject, *(own.keys() - entry.options.keys())}
        used |= {key for key, x in self._family.settings.items() if x.needs in (None, *own)}
        used |= point["env"].parameters().keys() if "env" in point else set()
        return {key: value for key, value in point.items() if key in used}

    def _with_inputs(self, point: Settings) -> Settings:
        """Replace the names of the MDP and of any files by their contents."""
        settings = dict(point)
        if env := point.get("env"):
            options = {key: point[key] for key in env.parameters() if key in point}
            fresh = bool(point.get("fresh_env"))
            if (name := _identity({"": env, "fresh_env": fresh, **options})) not in self._mdps:
                built = self._mdps[name] = _drawing(env, options) if fresh else env.build(options)
                example = built(jax.random.key(0)) if fresh else built
                mdps = (
                    unstacked(example)
                    if self._family.studies.takes_stacks
                    else [checked_mdp(example)]
                )
                hashed = [(identity(x), x.bernoulli) for x in mdps]
                self._inputs.setdefault(f"env {env.label}", []).extend(hashed)
                self._hashes[id(built)] = digest(hashed)
            settings["env"] = self._mdps[name]
        for key in _FILE_READERS.keys() & self._family.settings.keys() & point.keys():
            settings[key] = None
            if file := point[self._family.subject].options.get(key, point[key]):
                settings[key] = self.once(
                    _FILE_READERS[key], self.study.folder / file, point.get("encoding")
                )
                self._inputs[f"{key} {file}"] = [settings[key]]
                self._hashes[id(settings[key])] = digest(settings[key])
        return settings

    def _build(self, point: Settings, **more: Any) -> Any:
        entry = point[self._family.subject]
        return entry.build(point | entry.options | more)

    def _cell(self, point: Settings, settings: Settings) -> Cell:
        def build(**more: Any) -> Any:
            built.append(self._build(point, **more))
            return built[-1]

        built = self._algorithms.setdefault(point[self._family.subject].label, [])
        with self._naming(point):
            return self._family.studies.cell(settings, build, self.once)

    def _label(self, point: Settings) -> str:
        return " on ".join(
            point[key].label for key in (self._family.subject, "env") if key in point
        )

    @contextlib.contextmanager
    def _naming(self, point: Settings) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            cause = str(error).removeprefix(f"{point[self._family.subject].label}: ")
            raise InputError(f"{self._label(point)}: {cause}") from None


def _identity(point: Settings) -> str:
    return repr(sorted((k, v.label if isinstance(v, Entry) else v) for k, v in point.items()))


def _drawing(env: Entry, options: Settings) -> Any:
    """Return the function from a key to an MDP of that entry."""
    if "env_seed" not in env.parameters():
        raise InputError(
            f"fresh_env needs a random environment, such as garnet-20x3, not {env.label}"
        )
    return lambda key: env.build(options | {"env_seed": key})


def example_of(env: Any) -> Any:
    """Return an MDP, or one of those that a function draws."""
    return checked_mdp(env(jax.random.key(0))) if callable(env) else env
