"""Finds the recipe that a name, a file or a run stands for."""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from polytrain import backends
from polytrain.data.plain_yaml import read_yaml
from polytrain.errors import PolytrainError, suggest
from polytrain.families import settings
from polytrain.families.assembly import make_trainer
from polytrain.families.catalogue import RECIPES
from polytrain.families.recipe import Recipe
from polytrain.families.settings import Settings
from polytrain.runs.folder import CHECKPOINTS, CONFIG
from polytrain.runs.places import Place
from polytrain.trainer import Trainer


def built_in(name: Any) -> type[Recipe]:
    if not isinstance(name, str) or name not in RECIPES:
        raise PolytrainError(f"Unknown recipe {name!r}. {suggest(name, RECIPES)}")
    module, class_name, _ = RECIPES[name]
    return getattr(import_module(f"polytrain.families.{module}"), class_name)


def load_recipe(source: str, *layers: Settings, under: Settings | None = None) -> Recipe:
    """`source` is a built-in name, a YAML file or a Python file. Settings count in the order: the
    recipe's defaults, `under`, the YAML file's, and each of `layers`.
    """
    is_script, from_file = source.lower().endswith(".py"), {}
    if source.lower().endswith((".yaml", ".yml")):
        from_file = read_settings(Place.of(source))
        kind = built_in(_recipe_name(from_file, source))
    else:
        kind = _from_script(Path(source)) if is_script else built_in(source)
    values = settings.merged(under or {}, from_file, *layers)
    for layer in (under or {}, *layers):
        if (named := layer.get("recipe", kind.name)) != kind.name:
            raise PolytrainError(
                f"The settings are those of the recipe {named!r}, not {kind.name!r}. Use that one."
            )
    values.pop("recipe", None)
    if (script := values.pop("script", None)) and not is_script:
        raise PolytrainError(
            f"These settings belong to the Python recipe {script}, and a configuration never runs code. Name the "
            "file yourself: `polytrain train FILE.py --config config.yaml`, or --recipe FILE.py for a run."
        )
    recipe = kind(values)
    recipe.script = str(Path(source).resolve()) if is_script else None
    for key in ("root", "sbd", "images"):
        if (path := getattr(recipe.config.data, key, None)) and Path(path).expanduser().exists():
            setattr(recipe.config.data, key, str(Path(path).expanduser().resolve()))
    return recipe


def read_settings(file: Place) -> Settings:
    if not file.is_file():
        raise PolytrainError(f"{file} does not exist.")
    values = read_yaml(file)
    if not isinstance(values, dict):
        raise PolytrainError(f"{file} holds no keys. Start it with a line such as `recipe: segmentation`.")
    return settings.nested(values)


def _recipe_name(values: Settings, source: str) -> Any:
    if "recipe" not in values:
        raise PolytrainError(f"{source} names no recipe. Add a line such as `recipe: segmentation`.")
    return values["recipe"]


def _from_script(path: Path) -> type[Recipe]:
    spec = spec_from_file_location(path.stem if path.stem not in sys.modules else f"_recipe_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise PolytrainError(f"{path} does not exist.")
    # As for a script: it can import its neighbours, and loader processes can import it.
    sys.path.append(str(path.resolve().parent))
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    classes = [
        value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Recipe)
    ]
    own = {kind for kind in classes if kind.__module__ == spec.name}
    chosen = getattr(module, "recipe", own.pop() if len(own) == 1 else None)
    if chosen not in classes:
        raise PolytrainError(
            f"{path} must define one class that derives from a built-in recipe, or pick one with `recipe = CLASS`."
        )
    return chosen


def run_settings(run: Place) -> Settings:
    """A run's configuration, without what belonged to the machine that it ran on."""
    values = read_settings(run / CONFIG)
    if "recipe" not in values:
        raise PolytrainError(
            f"{run} was trained from Python and not by a recipe. Build its model, then call trainer.load(RUN)."
        )
    if "POLYTRAIN_BACKEND" in os.environ or values.get("backend") not in backends.installed():
        values.pop("backend", None)
    if "val_share" in (data := values.get("data") or {}) and "area" in (values.get("augment") or {}):
        # Runs of `classification` from before this key was there split their files one by one.
        data.setdefault("keep_groups", False)
    if "precision" in values:
        values["precision"] = str(values["precision"]).partition(":")[0]
    return {key: value for key, value in values.items() if key not in ("device", "strategy", "compile")}


def open_run(
    source: str, *, recipe: str | None = None, overrides: Settings | None = None, best: bool = False
) -> tuple[Recipe, Trainer]:
    """A recipe with the weights at `source`: a run, one of its checkpoints or, given `recipe`, any weights."""
    place = Place.of(source)
    inner, _, _ = source.replace(os.sep, "/").rpartition(f"/{CHECKPOINTS}/")
    run = next((run for run in (place, Place.of(inner or source)) if (run / CONFIG).is_file()), None)
    if run is None and recipe is None:
        cause = f"holds no {CONFIG}" if place.exists() else "does not exist"
        raise PolytrainError(f"{source} {cause}. Give a run's folder, or a weights file with --recipe RECIPE.")
    saved = {} if run is None else run_settings(run)
    chosen = load_recipe(recipe or built_in(saved["recipe"]).name, overrides or {}, under=saved)
    trainer = make_trainer(chosen, chosen.network())
    trainer.load(source, best=best)
    return chosen, trainer
