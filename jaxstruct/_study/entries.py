"""The environments and algorithms that a study names, with their own options."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from jaxstruct._core import InputError, PyTree, names
from jaxstruct._core.calls import Configurable
from jaxstruct._core.pytree import brief, printed_values
from jaxstruct._io.environments import environment
from jaxstruct._io.files import printable
from jaxstruct._io.imports import imported
from jaxstruct._io.samples import load_population
from jaxstruct._io.tables import is_table
from jaxstruct._mdp.envs import catalog

_Value = TypeVar("_Value")
# The functions that are given as parameters, by the parameter and the name that stands for them.
Functions = Mapping[tuple[str, str], Callable[..., object]]
# The settings of a study that the table of an environment may replace.
OF_ENVIRONMENTS = {"env": ("horizon", "episode_length"), "population": ("horizon", "sigma")}


class Entry(NamedTuple):
    """An environment or an algorithm of a study, with the function that builds it."""

    name: str
    label: str
    options: dict[str, object]  # these replace the study's own settings
    function: Callable[..., object]
    origin: str  # "catalog", "function" or "object"
    functions: Functions

    def parameters(self) -> dict[str, object]:
        return names.parameters(self.function)

    def arguments(self, settings: Mapping[str, object]) -> dict[str, object]:
        """Return the settings that it takes. A number gets the type of its default if it can."""
        own = self.parameters().items()
        return {name: _typed_like(x, settings[name]) for name, x in own if name in settings}

    def build(self, settings: dict[str, object]) -> object:
        for name, default in self.parameters().items():
            if default is inspect.Parameter.empty and name not in settings:
                raise InputError(f"{self.label} needs a value for {name}")
        arguments = self.arguments(settings)
        for (key, name), function in self.functions.items():
            if arguments.get(key) == name:
                arguments[key] = function
        try:
            return self.function(**arguments)
        except InputError as error:
            if "." in self.label and self.label in str(error):  # a reader has named the file
                raise
            raise InputError(f"{self.label}: {error}") from None

    def record(self) -> object:
        if self.label == self.name and not self.options:
            return self.name
        return {"name": self.name, "label": self.label, **self.options}


def _typed_like(default: object, value: object) -> object:
    if type(default) is float and type(value) is int:
        return float(value)
    if type(default) is int and type(value) is float and value.is_integer():
        return int(value)
    return value


def normalize_key(key: object, known: Collection[str]) -> str:
    """Spell a key as `known` does. Letter case counts only where that has to decide."""
    name = str(key).strip().replace("-", "_")
    return name if name in known else next((x for x in known if x.lower() == name.lower()), name)


def normalize_keys(table: Mapping[str, _Value], known: Collection[str]) -> dict[str, _Value]:
    normalized: dict[str, _Value] = {}
    for key, value in table.items():
        if (name := normalize_key(key, known)) in normalized:
            raise InputError(f"the key {name} is given twice")
        normalized[name] = value
    return normalized


def read_entry(
    kind: str, given: object, known: Mapping[str, Callable[..., object]], folder: Path
) -> Entry:
    """Read an entry from a name, a Python object, or a table of `name`, `label` and options."""
    options = (
        normalize_keys(given, ("name", "label")) if isinstance(given, Mapping) else {"name": given}
    )
    if "name" not in options:
        example = next(iter(known), "riverswim-6")
        raise InputError(f'a table under {kind} needs a name, as in {{ name = "{example}" }}')
    what, label = options.pop("name"), options.pop("label", None)
    function: Callable[..., object]
    if isinstance(what, PyTree):
        name, function, origin = _described(what)[0], lambda: what, "object"
    elif callable(what):
        name, origin = name_of(what), "function"
        function = catalog.with_env_seed(what) if kind == "env" else what
    elif not isinstance(what, str):
        raise InputError(f"{kind} must be a name, not {what!r}")
    elif kind == "env":
        name, origin = catalog.spelling(what), "catalog"
        function = environment(name, folder)
    elif kind == "population" and is_table(what.strip()):
        name, origin = what.strip(), "catalog"
        function = functools.partial(load_population, folder / Path(name).expanduser())
    elif re.fullmatch(r"\w+([.:]\w+)+", what.strip()):
        name, origin = what.strip(), "function"
        function = imported(name, folder)
    else:
        name, origin = names.look_up(kind, what, known), "catalog"
        function = known[name]
    keys = [*names.parameters(function), *OF_ENVIRONMENTS.get(kind, ())]
    options = dict(sorted(normalize_keys(options, keys).items()))
    parameters = {} if kind in OF_ENVIRONMENTS else names.parameters(function)
    options, functions = with_named_functions(options, parameters, folder)
    shown = ", ".join(f"{key}={value}" for key, value in options.items() if key != "horizon")
    label = str(label) if label is not None else f"{name} ({shown})" if shown else name
    return Entry(printable(name), printable(label), options, function, origin, functions)


def name_of(function: Callable[..., object]) -> str:
    inner = getattr(function, "func", function)
    return getattr(inner, "__name__", type(inner).__name__)


def with_named_functions(
    table: Mapping[str, object], parameters: Mapping[str, object], folder: Path
) -> tuple[dict[str, object], Functions]:
    """Put names, which can be stored, in place of the functions that a table gives an algorithm.

    Text like `module:name` is imported, unless the parameter's default is a number or text.
    """
    functions: dict[tuple[str, str], Callable[..., object]] = {}

    def named(key: str, value: object) -> object:
        if isinstance(value, list):
            return [named(key, one) for one in value]
        if isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", name := value.strip()):
            value = imported(name, folder)
        elif isinstance(value, functools.partial):
            bound = [
                *map(brief, value.args),
                *(f"{k}={brief(x)}" for k, x in value.keywords.items()),
            ]
            name = f"{name_of(value)}({', '.join(bound)})"
        elif callable(value):
            name = name_of(value)
        else:
            return value
        if functions.setdefault((key, name), value) != value:
            raise InputError(
                f"two functions under {key} are called {name!r}; define each under its own name, "
                "or bind what differs with functools.partial"
            )
        return name

    keys = {key for key, default in parameters.items() if default is None or callable(default)}
    return {key: named(key, x) if key in keys else x for key, x in table.items()}, functions


def told_apart(entries: list[Entry]) -> list[Entry]:
    """Label the objects and partial functions that share a name by what differs between them."""
    labelled = []
    for entry in entries:
        others = [x for x in entries if x is not entry and x.name == entry.name]
        is_python = entry.origin == "object" or isinstance(entry.function, functools.partial)
        if others and is_python and entry.origin != "catalog" and entry.label == entry.name:
            entry = entry._replace(label=printable(_label_among(entry, others)))
        labelled.append(entry)
    return labelled


def _label_among(entry: Entry, others: list[Entry]) -> str:
    theirs = [_values(other) for other in others]
    differences = [
        f"{name}={value}"
        for name, value in _values(entry).items()
        if any(values.get(name) != value for values in theirs)
    ]
    return f"{entry.name} ({', '.join(differences)})" if differences else f"{entry.name}()"


def _values(entry: Entry) -> dict[str, str]:
    """Return the value of each parameter, as text."""
    if entry.origin == "object":
        values = _described(entry.function())[1]
    else:
        values = entry.parameters() | entry.arguments(entry.options)
    return {name: brief(x) for name, x in values.items() if x is not inspect.Parameter.empty}


def _described(made: object) -> tuple[str, dict[str, object]]:
    if isinstance(made, Configurable):
        return made._description()
    assert isinstance(made, PyTree)
    return type(made).__name__, printed_values(made)
