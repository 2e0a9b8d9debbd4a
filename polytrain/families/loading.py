"""Finds the recipe that a name, a file or a run stands for."""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from polytrain import backends
from polytrain.checkpoint import tensors
from polytrain.data.formats.legends import shifted_classes
from polytrain.data.io.plain_yaml import read_yaml
from polytrain.errors import PolytrainError, listing, suggest, warn
from polytrain.export.writing import FACTS_KEY
from polytrain.families.assembly import make_trainer, network_settings
from polytrain.families.catalogue import RECIPES
from polytrain.families.common import settings
from polytrain.families.common.planning import AUTO
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.settings import Settings
from polytrain.families.splits.earlier_run import EarlierRun
from polytrain.runs.folder import CHECKPOINTS, CONFIG, RunFolder
from polytrain.storage.paths import AnyPath
from polytrain.trainer import Trainer

# No weight depends on these.
_FREE_KEYS = ("model.trainable_stages", "model.input_scale")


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
        from_file = read_settings(AnyPath.of(source))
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
    stored = [
        own for own in (under or {}, from_file, *layers) if "effort" in own and "model" in own and "seed" in own
    ]
    if any(own.get("epochs", AUTO) != AUTO and own["effort"] != values["effort"] for own in stored):
        warn(
            "effort changes no key that is stored already, such as epochs. For a new plan, start from the recipe's name."
        )
    if isinstance(start := values.get("weights"), str) and kind._planner is not None and not under:
        values = settings.merged(_network_of(start, kind), kind._planner.without_auto(values))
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


def _network_of(weights: str, kind: type[Recipe]) -> Settings:
    """The keys that keep a plan from choosing a network which these weights do not fit."""
    assert kind._planner is not None
    if weights.startswith("hf://"):
        saved = {}
    elif (run := _run_of(weights)) is not None:
        saved = settings.flat(read_settings(run / CONFIG))
    else:
        facts = _exported_facts(AnyPath.of(weights))
        saved = {**facts.get("settings", {}), "recipe": facts.get("recipe")}
    if saved.get("effort") is None or "_planner" not in vars(kind):
        return {"effort": None}
    keys = [key for key in kind._planner.keys if key.startswith("model.") and key not in _FREE_KEYS]
    keys = keys if saved.get("recipe") == kind.name else [key for key in keys if key == "model.backbone"]
    return settings.nested({"effort": "default"} | {key: saved[key] for key in keys if key in saved})


def read_settings(file: AnyPath) -> Settings:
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


def run_settings(run: AnyPath) -> Settings:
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
    data.pop("split", None)
    if data and "repeats" not in data:
        _as_in_first_release(values, data)
    if "precision" in values:
        values["precision"] = str(values["precision"]).partition(":")[0]
    return {
        key: value for key, value in values.items() if key not in ("device", "threads", "strategy", "compile")
    }


def _as_in_first_release(values: Settings, data: Settings) -> None:
    """What a run from before these keys were there did. Its other keys tell which family it is of."""
    data["repeats"], values["effort"] = "keep", None
    if "backbone" in (values.get("model") or {}):
        data["pixels"] = "rgb"
    if "keep_groups" in data and "train_split" not in data:
        data["multi_label"] = False
    if "pad_to_multiple" in data:
        values.setdefault("eval", {})["tile"] = None


def open_run(
    source: str, *, recipe: str | None = None, overrides: Settings | None = None, best: bool = False
) -> tuple[Recipe, Trainer]:
    """A recipe with the weights at `source`: a run, one of its checkpoints or, given `recipe`, any weights."""
    run = _run_of(source)
    if run is None and recipe is None:
        cause = f"holds no {CONFIG}" if AnyPath.of(source).exists() else "does not exist"
        raise PolytrainError(f"{source} {cause}. Give a run's folder, or a weights file with --recipe RECIPE.")
    facts = {} if run is not None or source.startswith("hf://") else _exported_facts(AnyPath.of(source))
    saved = settings.nested(facts.get("settings", {})) if run is None else run_settings(run)
    chosen = load_recipe(recipe or built_in(saved["recipe"]).name, overrides or {}, under=saved)
    if run is not None:
        was_stopped = any((saved.get("stop") or {}).get(key) is not None for key in ("patience", "target"))
        _follow(chosen, EarlierRun(run, saved.get("data") or {}, "score", is_selected=best or was_stopped))
    elif not source.startswith("hf://"):
        data = {"classes": facts.get("classes")}
        _follow(chosen, EarlierRun(AnyPath.of(source), data, "score", summary=facts.get("split")))
    trainer = make_trainer(chosen, chosen.portable_network())
    trainer.load(source, best=best)
    return chosen, trainer


def follow_earlier_run(recipe: Recipe, resumed: str | None) -> None:
    """Hold a run to the split and the classes of the one that it resumes, or else whose weights it starts from."""
    if resumed is not None and (AnyPath.of(resumed) / CONFIG).is_file() and RunFolder(resumed).store.steps():
        run = AnyPath.of(resumed)
        _follow(recipe, EarlierRun(run, run_settings(run).get("data") or {}, "resume"))
    elif (source := recipe.config.weights) is not None and not source.startswith("hf://"):
        start = _run_of(source)
        if start is not None and "recipe" in (saved := read_settings(start / CONFIG)):
            _follow(recipe, EarlierRun(start, saved.get("data") or {}, "start"))


def _run_of(source: str) -> AnyPath | None:
    """The run that `source` is, or is a checkpoint of."""
    inner, _, _ = f"./{source}/".replace(os.sep, "/").rpartition(f"/{CHECKPOINTS}/")
    runs = [source, *([inner.removeprefix("./")] if inner else [])]
    return next((run for run in map(AnyPath.of, runs) if (run / CONFIG).is_file()), None)


def _exported_facts(file: AnyPath) -> Settings:
    """Of its settings, a file may give only those that describe a network."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError), file.reading() as stream:
        facts = json.loads(tensors.read_metadata(stream, file.size())[FACTS_KEY])
        return facts | {"settings": network_settings(facts.get("settings", {}))}
    return {}


def _follow(recipe: Recipe, run: EarlierRun) -> None:
    recipe.kept_split.earlier = run
    before = [str(name) for name in run.data.get("classes") or ()]
    if not before or (now := recipe.classes) == before:
        return
    moved = shifted_classes(before, now)
    if run.use != "start" and (moved or len(now) != len(before)):
        raise PolytrainError(
            f"{run.path} has an output for each of {listing(before, 8)}, in that order, but the classes are now "
            f"{listing(now, 8)}. Keep those as data.classes, or train a new run with weights={run.path}."
        )
    if run.use == "start" and len(now) == len(before):
        warn(
            f"The outputs of {run.path} were trained for {listing(before, 8)}, and now stand for {listing(now, 8)}."
        )
