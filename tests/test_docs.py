import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def test_the_manuals_own_learner_learns():
    names = {"__name__": __name__}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/learners.md").read_text("utf-8"), re.S)[1],
        names,
    )
    first_half, second_half = np.diff(names["run"].pseudo_regret[49::50], prepend=0)
    assert second_half < first_half / 10


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
