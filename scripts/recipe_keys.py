"""Writes docs/reference/keys.md from the descriptions of the recipes' keys in the code."""

from functools import reduce
from pathlib import Path

import yaml

from polytrain.families.catalogue import RECIPES
from polytrain.families.common.settings import all_keys, description
from polytrain.families.loading import built_in

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/keys.md"
INTRODUCTION = """\
<!-- scripts/recipe_keys.py writes this page. Change a description in the code, and run that script. -->

# Recipe keys

Set a key on the command line as `KEY=VALUE`, or in a YAML file. [Recipes](../recipes.md#setting-keys) explains how values
are written. `polytrain recipes NAME` prints the same descriptions with all of one recipe's defaults.

## Keys of every recipe

The defaults of these keys differ from recipe to recipe, and a [plan](../recipes.md#the-plan) fits some to the data.
"""


def table(headings, rows):
    return [f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows)]


def default(recipe, key):
    if recipe.config.effort and key in recipe.planner.keys:
        return "planned"
    value = reduce(dict.get, key.split("."), recipe.config.model_dump(mode="json"))
    return f"`{yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}`"


def page():
    families = {}
    for name in RECIPES:
        recipe = built_in(name)()
        families.setdefault(recipe.Config, []).append(recipe)
    described = {
        config: [(key, description(field)) for key, field in all_keys(config).items()] for config in families
    }
    first, *others = described.values()
    shared = [pair for pair in first if all(pair in pairs for pairs in others)]
    lines = [INTRODUCTION, *table(["Key", "Meaning"], ([f"`{key}`", text] for key, text in shared))]
    for config, recipes in families.items():
        names = [f"`{recipe.name}`" for recipe in recipes]
        rows = (
            [f"`{key}`", text, *(default(recipe, key) for recipe in recipes)]
            for key, text in described[config]
            if (key, text) not in shared
        )
        lines += ["", f"## {' and '.join(names)}", ""]
        lines += table(["Key", "Meaning", *(f"Default in {name}" for name in names)], rows)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
