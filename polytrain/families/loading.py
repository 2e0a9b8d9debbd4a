"""Finds the recipe that a name, a file or a run stands for."""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from polytrain import backends
from polytrain.checkpoint import tensors
from polytrain.data.formats.legends import shifted_classes
from polytrain.data.io.plain_yaml import read_yaml
from polytrain.errors import PolytrainError, listing, suggest, warn
from polytrain.export.writing import FACTS_KEY
from polytrain.families.assembly import make_trainer, portable_network
from polytrain.families.catalogue import RECIPES
from polytrain.families.common import settings
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.settings import AUTO, Settings
from polytrain.families.deployment import network_settings
from polytrain.families.splits.earlier_run import EarlierRun
from polytrain.migration import settings as migration
from polytrain.runs.folder import CHECKPOINTS, CONFIG, RunFolder
from polytrain.runs.record import read_summary
from polytrain.state import Status
from polytrain.storage.paths import AnyPath
from polytrain.trainer import Trainer

# No weight depends on these, or they follow from the data.
_FREE_MODEL_KEYS = (
    "trainable_stages",
    "input_scale",
    "dropout",
    "bands",
    "gate",
    "focal_power",
    "focal_offset",
)
_MACHINE_KEYS = ("device", "threads", "strategy", "compile")


def built_in(name: object) -> type[Recipe]:
    if not isinstance(name, str) or name not in RECIPES:
        raise PolytrainError(f"Unknown recipe {name!r}. {suggest(str(name), RECIPES)}")
    module, class_name, _ = RECIPES[name]
    return getattr(import_module(f"polytrain.families.{module}"), class_name)


def load_recipe(
    source: str, *layers: Settings, under: Settings | None = None, assumed: Settings | None = None
) -> Recipe:
    """`source` is a built-in name, a YAML file or a Python file.

    Settings count in the order: the recipe's defaults, `under`, the YAML file's, and each of `layers`. The dotted keys
    in `assumed` fill only what all of those leave to the family.
    """
    is_script, from_file = source.lower().endswith(".py"), {}
    if source.lower().endswith((".yaml", ".yml")):
        if "recipe" not in (from_file := read_settings(source)):
            raise PolytrainError(f"{source} names no recipe. Add a line such as `recipe: segmentation`.")
        kind = built_in(from_file["recipe"])
    else:
        kind = _from_script(Path(source)) if is_script else built_in(source)
    layers = (under or {}, from_file, *layers)
    values = settings.merged(*layers)
    for layer in layers:
        if (named := layer.get("recipe", kind.name)) != kind.name:
            raise PolytrainError(
                f"The settings are those of the recipe {named!r}, not {kind.name!r}. Use that."
            )
        is_whole_plan = {"effort", "model", "seed"} <= layer.keys() and layer.get("epochs", AUTO) != AUTO
        if is_whole_plan and layer["effort"] != values["effort"]:
            warn(
                "effort changes no key that is stored, such as epochs. For a new plan, start from the recipe's name."
            )
    values.pop("recipe", None)
    if (script := values.pop("script", None)) and not is_script:
        raise PolytrainError(
            f"These settings belong to the Python recipe {script}, and a configuration never runs code. Name the "
            "file yourself: `polytrain train FILE.py --config config.yaml`, or --recipe FILE.py for a run."
        )
    recipe = kind(values)
    if recipe.config.weights is not None and recipe.config.effort is not None and not under:
        assumed = _network_of(recipe.config.weights, kind)
    if assumed:
        known = {key: assumed[key] for key in settings.all_keys(kind.Config) if key in assumed}
        recipe = kind(settings.nested(known | recipe.planner.given))
    recipe.script = str(Path(source).resolve()) if is_script else None
    for key, folder in recipe.config.data.folders().items():
        if folder and (path := Path(folder).expanduser()).exists():
            setattr(recipe.config.data, key, str(path.resolve()))
    return recipe


def _network_of(weights: str, kind: type[Recipe]) -> Settings:
    """The dotted keys that keep a plan from choosing a network which these weights do not fit."""
    if (run := _run_of(weights)) is not None:
        saved = settings.flat(read_settings(run / CONFIG))
    else:
        facts = _exported_facts(weights)
        saved = migration.assumed_by_export(facts, _weight_names(weights)) | facts.get("settings", {})
        saved["recipe"] = facts.get("recipe", kind.name)
    name, known = saved.get("recipe"), settings.all_keys(kind.Config)
    if name == kind.name or (name in list(RECIPES) and issubclass(kind.Config, built_in(name).Config)):
        keys = [
            key for key in known if key.startswith("model.") and key.partition(".")[2] not in _FREE_MODEL_KEYS
        ]
    else:
        keys = ["model.backbone", "model.width"] if "model.backbone" in known.keys() & saved.keys() else []
    return {key: saved[key] for key in keys if key in saved}


def read_settings(source: str | AnyPath) -> Settings:
    if not (file := AnyPath.of(str(source))).is_file():
        raise PolytrainError(f"{file} does not exist.")
    if not isinstance(values := read_yaml(file), dict):
        raise PolytrainError(f"{file} holds no keys. Start it with a line such as `recipe: segmentation`.")
    if file.name != CONFIG:
        return settings.nested(values)
    return migration.to_repeat(settings.nested(values), AnyPath.of(str(file).removesuffix(CONFIG) or "."))


def _from_script(path: Path) -> type[Recipe]:
    spec = spec_from_file_location(path.stem if path.stem not in sys.modules else f"_recipe_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise PolytrainError(f"{path} does not exist.")
    # As for a script: it can import its neighbours, and loader processes can import it.
    sys.path.append(str(path.resolve().parent))
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    classes = [kind for kind in vars(module).values() if isinstance(kind, type) and issubclass(kind, Recipe)]
    defined = {kind for kind in classes if kind.__module__ == spec.name}
    chosen = getattr(module, "recipe", defined.pop() if len(defined) == 1 else None)
    if chosen not in classes:
        raise PolytrainError(
            f"{path} must define one class that derives from a built-in recipe, or pick one with `recipe = CLASS`."
        )
    return chosen


def _stored_settings(run: AnyPath) -> Settings:
    if "recipe" not in (values := read_settings(run / CONFIG)):
        raise PolytrainError(
            f"{run} was trained from Python and not by a recipe. Build its model, then call trainer.load(RUN)."
        )
    return migration.to_open(values, run)


def run_settings(run: AnyPath) -> Settings:
    """A run's configuration, without what belonged to one command or to the machine that it ran on."""
    values = _stored_settings(run)
    if "POLYTRAIN_BACKEND" in os.environ or values.get("backend") not in backends.installed():
        values.pop("backend", None)
    (values.get("data") or {}).pop("split", None)
    if "precision" in values:
        values["precision"] = str(values["precision"]).partition(":")[0]
    return {key: value for key, value in values.items() if key not in _MACHINE_KEYS}


def resumed_settings(run: AnyPath, given: Settings) -> Settings:
    """The run's settings, for going on with it under the `given` ones."""
    saved, stored = run_settings(run), _stored_settings(run)
    # Compiling and threads change the order of sums.
    if (saved | given).get("backend") == stored.get("backend"):
        saved["threads"] = stored.get("threads")
        saved["compile"] = stored["compile"] if isinstance(stored.get("compile"), bool) else None
    # A `steps` that was reached would leave nothing to do.
    if read_summary(run).get("status") == Status.FINISHED and saved.get("steps") is not None:
        del saved["steps"]
    return saved


def open_run(
    source: str, *, recipe: str | None = None, overrides: Settings | None = None, best: bool = False
) -> tuple[Recipe, Trainer]:
    """A recipe with the weights at `source`: a run, one of its checkpoints or, given `recipe`, any weights."""
    if (run := _run_of(source)) is not None:
        saved = run_settings(run)
        chosen = load_recipe(recipe or built_in(saved["recipe"]).name, overrides or {}, under=saved)
        was_stopped = any((saved.get("stop") or {}).get(key) is not None for key in ("patience", "target"))
        _follow(chosen, EarlierRun(run, saved.get("data") or {}, "score", is_selected=best or was_stopped))
    elif recipe is not None:
        chosen = _recipe_for_weights(source, recipe, overrides or {})
    else:
        cause = f"holds no {CONFIG}" if AnyPath.of(source).exists() else "does not exist"
        raise PolytrainError(f"{source} {cause}. Give a run's folder, or a weights file with --recipe RECIPE.")
    trainer = make_trainer(chosen, portable_network(chosen))
    trainer.load(source, best=best)
    return chosen, trainer


def _recipe_for_weights(source: str, name: str, overrides: Settings) -> Recipe:
    facts = _exported_facts(source)
    saved = settings.nested(facts.get("settings", {}))
    assumed = migration.assumed_by_export(facts, _weight_names(source))
    recipe = load_recipe(name, overrides, under=saved, assumed=assumed)
    if not source.startswith("hf://"):
        data = {"classes": facts.get("classes")}
        _follow(recipe, EarlierRun(AnyPath.of(source), data, "score", summary=facts.get("split")))
    config = recipe.config
    if "recipe" not in facts and config.effort is not None and (config.data.root or config.data.synthetic):
        how = "keep their defaults" if assumed else "are planned for this data, as in training"
        warn(f"{source} holds no settings, so those that you left out {how}.")
        if not assumed:
            recipe.planner.plan()
    return recipe


def follow_earlier_run(recipe: Recipe, resumed: str | None = None) -> None:
    """Hold a run to the split and the classes of the one that it resumes, or else whose weights it starts from."""
    if resumed is not None and (AnyPath.of(resumed) / CONFIG).is_file() and RunFolder(resumed).store.steps():
        run = AnyPath.of(resumed)
        _follow(recipe, EarlierRun(run, run_settings(run).get("data") or {}, "resume"))
    elif (start := _run_of(recipe.config.weights)) and "recipe" in (saved := read_settings(start / CONFIG)):
        _follow(recipe, EarlierRun(start, saved.get("data") or {}, "start"))


def _run_of(source: str | None) -> AnyPath | None:
    """The run that `source` is, or is a checkpoint of."""
    if source is None or source.startswith("hf://"):
        return None
    inner, _, _ = f"./{source}/".replace(os.sep, "/").rpartition(f"/{CHECKPOINTS}/")
    runs = [source, *([inner.removeprefix("./")] if inner else [])]
    return next((run for run in map(AnyPath.of, runs) if (run / CONFIG).is_file()), None)


def _exported_facts(source: str) -> Settings:
    """Of its settings, a file may give only those that describe a network."""
    if not source.startswith("hf://"):
        file = AnyPath.of(source)
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError), file.reading() as stream:
            facts = json.loads(tensors.read_metadata(stream, file.size())[FACTS_KEY])
            return facts | {"settings": network_settings(facts.get("settings", {}))}
    return {}


def _weight_names(source: str) -> list[str]:
    """Of a safetensors file. Anything else gives none."""
    if not source.startswith("hf://"):
        file = AnyPath.of(source)
        with suppress(OSError, ValueError), file.reading() as stream:
            return list(tensors.read_layout(stream, file.size()))
    return []


def _follow(recipe: Recipe, run: EarlierRun) -> None:
    recipe.data.kept_split.earlier = run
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
