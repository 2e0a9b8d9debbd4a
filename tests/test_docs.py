"""The examples in the manual and in docstrings run. A block marked `py` is a fragment, and does not."""

import doctest
import re
from importlib import import_module

import pytest

from polytrain import picking, schedules, trainer
from polytrain.families.catalogue import RECIPES
from polytrain.families.loading import built_in
from polytrain.families.settings import all_keys
from tests.support.places import REPOSITORY, python

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(backend, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POLYTRAIN_BACKEND", backend)
    for block in EXAMPLES[page]:
        if f"import {'tensorflow' if backend == 'torch' else 'torch'}" in block:
            continue
        exec(block.replace('backend="tf"', f"backend={backend!r}"), {"__name__": "example"})


@pytest.mark.parametrize("module", [picking, schedules, trainer])
def test_docstring_examples_give_what_they_show(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_every_key_of_a_recipe_is_in_the_manual():
    page = "".join((REPOSITORY / f"docs/{name}.md").read_text() for name in ("recipes", "families", "data"))
    keys = {key for name in RECIPES for key in all_keys(built_in(name).Config)}
    set_by_flags_or_data = {"backend", "data.root", "data.classes"}
    assert [
        key
        for key in keys - set_by_flags_or_data
        if f"`{key.rpartition('.')[2]}`" not in page and key not in page
    ] == []


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    modules = ["", ".data", ".hooks", ".losses", ".metrics", ".optim", ".schedules", ".trackers"]
    names = {name for module in modules for name in import_module(f"polytrain{module}").__all__}
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(("script", "needs"), [("timm_model.py", "timm"), ("keras_model.py", "tensorflow")])
def test_example_script_learns(script, needs, tmp_path):
    pytest.importorskip(needs)
    assert float(python(REPOSITORY / "examples" / script, cwd=tmp_path).stdout.split()[-1]) > 0.85


def test_gan_example_draws_its_sheet(backend, tmp_path, monkeypatch):
    from examples import gan

    monkeypatch.chdir(tmp_path)
    gan.main(backend, "1")
    assert (tmp_path / "gan.png").stat().st_size > 1000
