"""Writes api.md from the docstrings: `python -m docs.reference`."""

import dataclasses
import importlib
import inspect
import types
from pathlib import Path

import jaxstruct

INTRODUCTION = """\
# API reference

Every public name, with its parameters and the first paragraph of its docstring. `help(name)` gives
the rest. Parameters after `*` are keyword-only, as are the fields of every class.
"""


def signature(thing: object) -> str:
    if inspect.isclass(thing) and not dataclasses.is_dataclass(thing):
        return ""
    words, starred = [], inspect.isclass(thing)
    for parameter in inspect.signature(thing).parameters.values():
        if f"{parameter.name}: Private." in (thing.__doc__ or ""):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            words, starred = [*words, "*"], True
        word = "**" * (parameter.kind is parameter.VAR_KEYWORD) + parameter.name
        if parameter.default is not parameter.empty:
            word += f"={getattr(parameter.default, '__name__', None) or repr(parameter.default)}"
        words.append(word)
    return f"({', '.join(word for word in words if word != 'self')})"


def row(name: str, thing: object) -> str:
    summary = " ".join(inspect.getdoc(thing).split("\n\n")[0].split()).replace("|", r"\|")
    return f"| `{name}{signature(thing)}` | {summary} |"


def section(module: types.ModuleType) -> list[str]:
    lines = [f"\n## {module.__name__}\n", "| Name | Summary |", "|---|---|"]
    for name in module.__all__:
        thing = getattr(module, name)
        if not inspect.ismodule(thing):
            lines.append(row(name, thing))
        if dataclasses.is_dataclass(thing):
            methods = (key for key in vars(thing) if not key.startswith("_"))
            own = {key: getattr(thing, key) for key in methods}
            lines += [
                row(f"{name}.{key}", f) for key, f in own.items() if callable(f) and f.__doc__
            ]
    return lines


def page() -> str:
    names = [name for name in jaxstruct.__all__ if inspect.ismodule(getattr(jaxstruct, name))]
    modules = [jaxstruct, *(importlib.import_module(f"jaxstruct.{name}") for name in names)]
    return INTRODUCTION + "\n".join(line for module in modules for line in section(module)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
