"""The examples of the user guide."""

import re
from pathlib import Path

import pytest

PAGES = ("guide.md", "family.md", "structured.md", "autodiff.md")
GUIDE = "".join((Path(__file__).parents[1] / "docs" / page).read_text() for page in PAGES)
EXAMPLES = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_example_runs_and_its_assertions_hold(example):
    for module in re.findall(r"^import (\w+)", example, re.MULTILINE):
        pytest.importorskip(module)
    exec(example, {})
