"""The manual's examples run, except fragments, which are marked `py`. Its recipe keys are those of the code."""

import re
import runpy
from typing import Literal, get_args, get_origin

import pytest
import yaml

from polytrain.families.catalogue import RECIPES
from polytrain.families.common.descriptions import description
from polytrain.families.common.settings import all_keys, flat
from polytrain.families.loading import built_in
from tests.support.places import REPOSITORY
from tests.support.processes import output_of_script

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
EXAMPLES = {
    page.relative_to(REPOSITORY).as_posix(): re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for page in PAGES
}
del EXAMPLES["docs/tutorial.md"]  # its blocks build on each other, and test_tutorial.py runs them


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(backend, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POLYTRAIN_BACKEND", backend)
    for block in EXAMPLES[page]:
        if f"import {'tensorflow' if backend == 'torch' else 'torch'}" in block:
            continue
        exec(block.replace('backend="tf"', f"backend={backend!r}"), {"__name__": "example"})


@pytest.mark.parametrize("name", RECIPES)
def test_every_key_of_a_recipe_is_described_with_its_choices(name):
    for key, field in all_keys(built_in(name).Config).items():
        assert description(field).endswith("."), f"{key} needs a docstring of whole sentences"
        for kind in (field.annotation, *get_args(field.annotation)):
            for choice in get_args(kind) if get_origin(kind) is Literal else ():
                assert f"`{choice}`" in field.description, f"The description of {key} lacks `{choice}`"


def test_manual_has_the_keys_as_the_code_describes_them():
    script = runpy.run_path(REPOSITORY / "scripts/recipe_keys.py")
    assert script["PAGE"].read_text() == script["page"](), "Run `python scripts/recipe_keys.py`"


@pytest.mark.parametrize("name", RECIPES)
def test_recipes_command_prints_the_defaults_under_the_descriptions_of_the_manual(cli, name):
    printed, recipe = cli("recipes", name).out, built_in(name)()
    defaults = flat({"recipe": name, **recipe.config.model_dump(mode="json")})
    assert flat(yaml.safe_load(printed)) == defaults | dict.fromkeys(recipe._planned_keys, "auto")
    manual = (REPOSITORY / "docs/reference/keys.md").read_text()
    commented = re.findall(r"((?:^ *# .*\n)+) *(\w+):", printed, re.MULTILINE)
    for key, (comment, last_part) in zip(all_keys(recipe.Config), commented, strict=True):
        assert key.endswith(last_part)
        assert f"| `{key}` | {' '.join(comment.replace('#', '').split())} |" in manual


@pytest.mark.parametrize(("script", "needs"), [("timm_model.py", "timm"), ("keras_model.py", "tensorflow")])
@pytest.mark.slow
def test_example_script_learns(script, needs, tmp_path):
    pytest.importorskip(needs)
    assert float(output_of_script(REPOSITORY / "examples" / script, tmp_path).split()[-1]) > 0.85


def test_token_example_gives_one_update_however_it_is_split(torch, capsys):
    pytest.importorskip("transformers")
    runpy.run_path(str(REPOSITORY / "examples/exact_by_token.py"))
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5


def test_gan_example_draws_its_sheet(backend, tmp_path, monkeypatch):
    from examples import gan

    monkeypatch.chdir(tmp_path)
    gan.main(backend, "1")
    assert (tmp_path / "gan.png").stat().st_size > 1000
