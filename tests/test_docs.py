"""The manual's blocks of `python` and `bash` run. Its recipe keys are those of the code."""

import re
import runpy
import shlex
from typing import Literal, get_args, get_origin

import pytest
import yaml

from polytrain.families.catalogue import RECIPES
from polytrain.families.common.settings import all_keys, description, flat
from polytrain.families.loading import built_in
from tests.support.places import REPOSITORY, python
from tests.support.processes import output_of_script
from tests.support.recipes import flags

PAGES = {
    page.relative_to(REPOSITORY).as_posix(): page.read_text()
    for page in [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
}
BLOCKS = {
    name: re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE) for name, text in PAGES.items()
}
# The tutorial's blocks build on each other, and test_tutorial.py runs them.
EXAMPLES = {
    name: [(language, code) for language, code in blocks if language in ("python", "bash")]
    for name, blocks in BLOCKS.items()
    if name != "docs/tutorial.md"
}
SHORT_RUN = ["steps=2", "eval.max_batches=1", "pictures.count=0"]


def starts_processes(page):
    return any(re.search(r"\b(launch|submit|tune)\(", code) for _, code in EXAMPLES[page])


def is_portable(code):
    return not re.search(r"^(import|from) (torch|keras|tensorflow|polytrain_)", code, re.MULTILINE)


def run_commands(cli, code):
    for program, *words in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
        assert program == "polytrain"
        if words[0] == "train":
            words += [*SHORT_RUN, *flags(words[1])] if words[1] in RECIPES else SHORT_RUN
        cli(*words)


def test_no_block_of_python_is_left_out_and_each_guide_opens_with_an_example():
    assert {language for blocks in BLOCKS.values() for language, _ in blocks} <= {
        "python",
        "bash",
        "sh",
        "text",
        "yaml",
    }
    for name in (name for name in PAGES if name.startswith("docs/guides/")):
        assert BLOCKS[name][0] in EXAMPLES[name], name
        assert "\n## " not in PAGES[name].partition("```")[0], name


@pytest.mark.parametrize("page", [name for name in EXAMPLES if EXAMPLES[name] and not starts_processes(name)])
def test_examples_run(both_backends, page, cli, tmp_path, monkeypatch):
    for language, code in EXAMPLES[page]:
        if language == "bash":
            run_commands(cli, code)
        else:
            exec(code, {"__name__": "example"})
    monkeypatch.setenv("POLYTRAIN_BACKEND", "tf")
    (tmp_path / "tf").mkdir()
    monkeypatch.chdir(tmp_path / "tf")
    for language, code in EXAMPLES[page]:
        if language == "python" and is_portable(code):
            exec(code, {"__name__": "example"})


@pytest.mark.launchers
@pytest.mark.parametrize("page", list(filter(starts_processes, EXAMPLES)))
def test_examples_that_start_processes_run(torch, page, tmp_path):
    for _, code in EXAMPLES[page]:
        (tmp_path / "example.py").write_text(code)
        python("example.py", cwd=tmp_path)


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
    assert flat(yaml.safe_load(printed)) == defaults | dict.fromkeys(recipe.planner.open_keys, "auto")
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
