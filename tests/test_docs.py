"""The examples in the manual and in docstrings run. A block marked `py` is a fragment, and does not."""

import doctest
import re

import pytest

from polytrain import schedules, trainer
from polytrain.families.catalogue import RECIPES
from polytrain.families.loading import built_in
from polytrain.families.settings import all_keys
from tests.support.places import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(backend, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POLYTRAIN_BACKEND", backend)
    for block in EXAMPLES[page]:
        exec(block.replace('backend="tf"', f"backend={backend!r}"), {"__name__": "example"})


@pytest.mark.parametrize("module", [schedules, trainer])
def test_docstring_examples_give_what_they_show(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_every_key_of_a_recipe_is_in_the_manual():
    page = (REPOSITORY / "docs/recipes.md").read_text()
    keys = {key for name in RECIPES for key in all_keys(built_in(name).Config)}
    set_by_flags_or_data = {"backend", "data.root", "data.classes"}
    assert [
        key
        for key in keys - set_by_flags_or_data
        if f"`{key.rpartition('.')[2]}`" not in page and key not in page
    ] == []
