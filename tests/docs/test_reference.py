"""The reference has every public name, as the site's build reads it."""

import dataclasses
import inspect
import re

import griffe

from docs.site import reading
from tests.helpers import ROOT


def test_every_public_name_is_on_one_page():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    listed = re.findall(r"^::: (\S+)", pages, re.M)
    # A module's line shows everything in its `__all__`.
    wanted = {".".join(name.split(".")[:2]) for name, _ in reading.public_names()}
    assert sorted(listed) == sorted(wanted)


def test_every_public_name_has_its_docstring_and_its_true_signature():
    extensions = griffe.load_extensions(reading.Reading)
    package = griffe.load("jaxstruct", search_paths=[ROOT], extensions=extensions)
    for name, value in reading.public_names():
        entry = package[name.partition(".")[2]]
        assert entry.docstring, f"the site would leave out {name}"
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            shown = [(x.name, x.kind.name) for x in entry.parameters if x.name != "self"]
            live = inspect.signature(value).parameters.values()
            assert shown == [(x.name, x.kind.name.lower()) for x in live], name
    assert package["c_ucrl"].parameters["delta"].default == "0.05"  # and not a constant's name
