"""`polytrain plan`, and what `polytrain train` says of its plan."""

import json
from typing import Any

from polytrain.cli.messages import say
from polytrain.families.assembly import Training
from polytrain.families.common.planning import Plan
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.settings import Settings
from polytrain.families.loading import follow_earlier_run, load_recipe, read_settings
from polytrain.storage.paths import AnyPath


def show(name: str, config: str | None, values: Settings, as_json: bool) -> None:
    recipe = load_recipe(name, {} if config is None else read_settings(AnyPath.of(config)), values)
    follow_earlier_run(recipe, None)
    Training(recipe)
    plan = recipe._plan
    if as_json:
        choices = {own.key: {"value": own.value, "reason": own.reason} for own in plan.choices} if plan else {}
        facts, seconds = (plan.facts, round(plan.seconds)) if plan else ([], None)
        say(json.dumps({"effort": recipe.config.effort, "data": facts, "keys": choices, "seconds": seconds}))
    elif plan is None:
        say(
            why_unplanned(recipe)
            or f"The recipe {recipe.name} makes no plan. `polytrain recipes` shows its fixed keys."
        )
    else:
        settings = [f"{own.key}={_written(own.value)}" for own in plan.choices]
        width = max(map(len, settings))
        say(
            "The data has",
            *(f"  {fact}" for fact in plan.facts),
            "",
            f"The plan for effort={recipe.config.effort} is",
        )
        say(*(f"  {text:<{width}}  {own.reason}" for text, own in zip(settings, plan.choices, strict=True)))
        say("", f"The estimated time is {_duration(plan)} on two cores of a laptop. A key that you give wins.")


def summary(recipe: Recipe) -> list[str]:
    """For the start of a run."""
    if (plan := recipe._plan) is None:
        return [why] if (why := why_unplanned(recipe)) else []
    shown = (
        "model.backbone",
        "data.size",
        "augment.crop",
        "batch_size",
        "epochs" if recipe.config.steps is None else "",
    )
    chosen = [
        own for own in plan.choices if own.key in shown and own.key not in plan.given and own.value is not None
    ]
    settings = " ".join(f"{own.key}={_written(own.value)}" for own in chosen)
    return (
        [f"Planned for effort={recipe.config.effort}: {settings}. `polytrain plan` gives the reasons."]
        if chosen
        else []
    )


def why_unplanned(recipe: Recipe) -> str | None:
    if not recipe._old_key or "effort" in recipe._chosen or "_planner" not in vars(type(recipe)):
        return None
    return (
        f"As {recipe._old_key} is given, the run keeps the network and the fixed defaults of version 0.1.0. To fit the "
        "other keys to the data, add effort=default."
    )


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _duration(plan: Plan) -> str:
    minutes = max(1, round(plan.seconds / 60))
    return f"{minutes / 60:.0f} hours" if minutes >= 120 else f"{minutes} minute{'s' * (minutes > 1)}"
