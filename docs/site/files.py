"""An MkDocs hook that gives a page to each file or folder of the repository that is linked to.

The manual links to source files and notebooks by relative paths, which work in the repository.
The site holds only its pages, so each such link is pointed at a page that shows the file.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
LINKED_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
IMAGES = {".png", ".svg"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pending = [(page, DOCS / page.src_uri) for page in files.documentation_pages()]

    def relinked(link: str, page: File, source: Path) -> str:
        target = ((source if source.is_dir() else source.parent) / link).resolve()
        if not target.exists() or not target.is_relative_to(ROOT):
            return link  # MkDocs reports it
        address = _address(target)
        if address not in files.src_uris:
            files.append(shown := File.generated(config, address, content=_markdown(target)))
            if target.is_dir() or target.suffix in (".md", ".ipynb"):
                pending.append((shown, target))
        return posixpath.relpath(address, posixpath.dirname(page.src_uri) or ".")

    while pending:
        page, source = pending.pop()
        text = page.content_string
        for match in reversed(list(LINKED_PATH.finditer(text))):
            text = text[: match.start()] + relinked(match[0], page, source) + text[match.end() :]
        page.content_string = text
    return files


def _address(target: Path) -> str:
    """Return where the site has a file. MkDocs skips names that start with a dot."""
    if target.is_relative_to(DOCS) and target.suffix in {".md", *IMAGES}:
        return target.relative_to(DOCS).as_posix()
    return f"files/{target.relative_to(ROOT).as_posix().lstrip('.')}.md"


def _markdown(target: Path) -> str:
    """Return a page that shows a file or lists a folder. The search leaves these pages out."""
    title = f"# `{target.relative_to(ROOT).as_posix()}`\n\n"
    if target.is_dir():
        names = sorted(path.name for path in target.iterdir() if path.name[0] not in "._")
        body = title + "".join(f"- [`{name}`]({name})\n" for name in names)
    elif target.suffix == ".md":
        body = target.read_text("utf-8")
    elif target.suffix == ".ipynb":
        body = "\n\n".join(map(_cell, json.loads(target.read_text("utf-8"))["cells"]))
    else:
        body = title + _fenced(target.read_text("utf-8"), target.suffix.lstrip("."))
    return "---\nsearch: {exclude: true}\n---\n" + body


def _cell(cell: dict[str, str | list[str]]) -> str:
    text = "".join(cell["source"])
    return _fenced(text, "python") if cell["cell_type"] == "code" else text


def _fenced(code: str, language: str) -> str:
    return f"`````{language}\n{code.rstrip()}\n`````\n"
