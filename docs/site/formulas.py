"""An MkDocs hook that turns LaTeX into MathML, which browsers draw with no script or web font."""

import html
import logging
import re

from latex2mathml.converter import convert
from mkdocs.structure.pages import Page

LOG = logging.getLogger("mkdocs.formulas")
# As pymdownx.arithmatex marks a formula, in a page or in a docstring.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content: str, page: Page, **_: object) -> str:
    def mathml(match: re.Match[str]) -> str:
        latex = html.unescape(match[2])
        markup = convert(latex, display="block" if match[1] == "div" else "inline")
        # The converter passes on a command that it does not know as if it were a name.
        if unknown := re.findall(r"\\[a-zA-Z]+", markup):
            LOG.warning("%s: cannot render %s in %s", page.file.src_uri, unknown[0], latex)
        return markup

    rendered = FORMULA.sub(mathml, content)
    prose = re.sub(r"<(code|math)\b.*?</\1>", "", rendered, flags=re.DOTALL)
    for line in re.findall(r".*\$.*", prose):
        LOG.warning(
            "%s: a $ is outside any formula (set $$...$$ apart with blank lines): %s",
            page.file.src_uri,
            line,
        )
    return rendered
