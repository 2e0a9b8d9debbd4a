"""`polytrain plan` and `polytrain recipes`, and what `polytrain train` says of its plan."""

import textwrap
from collections.abc import Collection, Iterator
from json import dumps

from pydantic import BaseModel

from polytrain.cli.flags import (
    NO_FLAGS,
    JsonFlag,
    Keys,
    RecipeFlags,
    RecipeSource,
)
from polytrain.cli.messages import say, table
from polytrain.families.assembly import Training
from polytrain.families.catalogue import RECIPES
from polytrain.families.common.planning import Planner, counted
from polytrain.families.common.settings import AUTO, description
from polytrain.families.loading import follow_earlier_run, load_recipe
from polytrain.runs.record import config_text


def plan(
    recipe: RecipeSource, /, *settings: Keys, flags: RecipeFlags = NO_FLAGS, json: JsonFlag = False
) -> None:
    chosen = load_recipe(recipe, *flags.layers(settings))
    follow_earlier_run(chosen)
    Training(chosen)
    planner, effort = chosen.planner, chosen.config.effort
    if json:
        keys = {key: {"value": value, "reason": reason} for key, (value, reason) in planner.choices.items()}
        seconds = round(planner.seconds) if effort else None
        say(dumps({"effort": effort, "data": planner.facts, "keys": keys, "seconds": seconds}))
    elif effort is None:
        say(f"{chosen.name} makes no plan with effort=null. `polytrain recipes {chosen.name}` shows its keys.")
    else:
        rows = [(f"  {_written(key, value)}", reason) for key, (value, reason) in planner.choices.items()]
        say("The data has", *(f"  {fact}" for fact in planner.facts), "")
        say(f"The plan for effort={effort} is", *table(rows), "")
        minutes = max(1, round(planner.seconds / 60))
        time = f"{minutes / 60:.0f} hours" if minutes >= 120 else counted(minutes, "minute")
        say(f"The estimated time is {time} on two cores of a laptop. A key that you give wins.")


def summary(planner: Planner) -> Iterator[str]:
    """For the start of a run."""
    shown = {"model.backbone", "data.size", "augment.crop", "batch_size"}
    shown = (shown | {"epochs"} if planner.config.steps is None else shown) - planner.given.keys()
    if chosen := [
        _written(key, value) for key, (value, _) in planner.choices.items() if key in shown and value
    ]:
        yield f"Planned for effort={planner.config.effort}: {' '.join(chosen)}. `polytrain plan` gives the reasons."


def _written(key: str, value: object) -> str:
    return f"{key}={value if isinstance(value, str) else dumps(value, separators=(',', ':'))}"


def recipes(name: str | None = None, /) -> None:
    """List the built-in recipes, or print the keys of one with their descriptions and defaults.

    Args:
        name: The recipe to print, as YAML that `polytrain train` takes.
    """
    if name is None:
        say(*table((recipe, summary) for recipe, (_, _, summary) in RECIPES.items()))
        return
    recipe = load_recipe(name)
    say(*config_text({"recipe": recipe.name}).splitlines())
    say(*_described(recipe.config, recipe.planner.open_keys))


def _described(config: BaseModel, open_keys: Collection[str], prefix: str = "") -> Iterator[str]:
    """The lines of `config` as YAML, with each key's description in a comment above it."""
    values = config.model_dump(mode="json")
    for name, field in type(config).model_fields.items():
        if isinstance(section := getattr(config, name), BaseModel):
            yield from (
                "",
                f"{name}:",
                *(f"  {line}" for line in _described(section, open_keys, f"{prefix}{name}.")),
            )
        else:
            yield from (f"# {line}" for line in textwrap.wrap(description(field), 96, break_on_hyphens=False))
            yield from config_text({name: AUTO if prefix + name in open_keys else values[name]}).splitlines()
