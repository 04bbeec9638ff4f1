"""Builds what one combination of a study names: its environment, its files and its algorithm."""

import contextlib
import functools
import json
import operator
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxstruct._core import InputError
from jaxstruct._core.identity import identity, libraries
from jaxstruct._io import format1
from jaxstruct._io.edges import load_edges
from jaxstruct._io.records import Record, Table
from jaxstruct._io.results import digest
from jaxstruct._mdp.model import checked_mdp
from jaxstruct._runtime.family import Once, Settings
from jaxstruct._study.description import Study
from jaxstruct._study.entries import Entry
from jaxstruct._teams.types import unstacked


class Point(NamedTuple):
    """One combination of a study, without the settings that it does not use."""

    env: Entry | None  # None if the study leaves the environment to its family
    algorithm: Entry
    settings: Settings

    @property
    def label(self) -> str:
        return " on ".join(entry.label for entry in (self.algorithm, self.env) if entry)

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            cause = str(error).removeprefix(f"{self.algorithm.label}: ")
            raise InputError(f"{self.label}: {cause}") from None


class Inputs(NamedTuple):
    """A point with its environment built and its files read."""

    point: Point
    settings: Settings  # with the environment, the graph and the measures in place of their names
    told: Settings  # what the environment tells the algorithm, where the study does not
    contents: dict[str, str]  # hashes of what was built and read

    def algorithm(self, **more: object) -> object:
        """Build the algorithm. The arguments replace its settings."""
        entry = self.point.algorithm
        return entry.build(self.told | self.point.settings | entry.options | more)


class Builder:
    """Builds the points of a study. Each environment and each file is built or read once."""

    def __init__(self, study: Study) -> None:
        self._study, self._family = study, study.family
        self.once: Once = functools.cache(operator.call)
        self._environments: dict[str, tuple[object, dict[str, str]]] = {}
        self._entries = {(kind, x.label): x for kind, own in study.entries.items() for x in own}

    def own_point(self, record: Record) -> Point:
        """Return the point for one of the study's own combinations."""
        entries = {x: self._entries[x, Table.of(record[x]).label] for x in self._study.entries}
        algorithm = entries.pop(self._family.subject)
        return self.point(next(iter(entries.values()), None), algorithm, record)

    def point(self, env: Entry | None, algorithm: Entry, record: Record) -> Point:
        own = algorithm.parameters()
        used = own.keys() - algorithm.options.keys()
        used |= {key for key, x in self._family.settings.items() if x.needs in (None, *own)}
        if source := env or self._study.default_environment:
            used |= source.parameters().keys()
        return Point(env, algorithm, {key: x for key, x in record.items() if key in used})

    def inputs(self, point: Point) -> Inputs:
        settings, told, contents = dict(point.settings), Settings(), dict[str, str]()
        if (environments := self._family.environments) is not None:
            source = point.env or self._study.default_environment
            assert source is not None
            built, contents = self._environment(environments.key, source, point.settings)
            settings[environments.key] = built
            told = environments.tells(built)
        if "edges" in self._family.settings and "edges" in settings:
            settings["edges"] = None
            if file := point.algorithm.options.get("edges", point.settings["edges"]):
                encoding = str(settings["encoding"]) if "encoding" in settings else None
                settings["edges"] = self.once(load_edges, self._study.folder / str(file), encoding)
                contents = contents | {f"edges {file}": digest(settings["edges"])}
        if isinstance(named := settings.get("record"), dict):
            settings["record"] = measures = {name: self._study.measures[name] for name in named}
            hashes = {f"measure {name}\n{libraries()}": identity(x) for name, x in measures.items()}
            contents = contents | hashes
        return Inputs(point, settings, told, contents)

    def _environment(
        self, kind: str, env: Entry, settings: Settings
    ) -> tuple[object, dict[str, str]]:
        """Return an environment or a function from a key to one, and its hashes."""
        options, is_fresh = env.arguments(settings), bool(settings.get("fresh_env"))
        key = repr((id(env.function), env.label, env.options, options, is_fresh))
        if key not in self._environments:
            name = name_in_contents(kind, env, settings) + " fresh" * is_fresh
            built = example = build_environment(env, settings)
            described = built
            if is_fresh and callable(built):
                example = built(jax.random.key(0))
                described = jax.make_jaxpr(built)(jax.random.key(0))
            contents = self._lasting_hashes(name, env, example)
            contents[f"{name} {libraries()}"] = identity(described)
            self._environments[key] = built, contents
        return self._environments[key]

    def _lasting_hashes(self, name: str, env: Entry, built: object) -> dict[str, str]:
        """Hash an environment's arrays in a way that holds under other libraries too."""
        if self._family.takes_mdp:
            mdps = unstacked(built) if self._family.studies.takes_stacks else [checked_mdp(built)]
            return format1.mdp_hashes(name, mdps)
        is_built_in = env.function in self._family.built_in_environments.values()
        return {} if is_built_in else {f"{name} arrays": digest(built)}


def build_environment(env: Entry, settings: Settings) -> object:
    """Return an entry's environment, or under `fresh_env` the function from a key to one."""
    if not settings.get("fresh_env"):
        return env.build(settings)
    if "env_seed" not in env.parameters():
        raise InputError(
            f"fresh_env needs a random environment, such as garnet-20x3, not {env.label}"
        )
    options = env.arguments(settings)
    return lambda key: env.build(options | {"env_seed": key})


def name_in_contents(kind: str, entry: Entry, settings: Settings) -> str:
    """Name an entry by its label, and by the settings of the study that change it."""
    defaults, given = entry.parameters(), entry.arguments(settings)
    changed = {
        key: x
        for key, x in given.items()
        if key not in entry.options and identity(x) != identity(defaults[key])
    }
    return f"{kind} {entry.label}\n{json.dumps(changed, sort_keys=True)}"
