"""`polytrain tune` and `polytrain find-lr`."""

import shlex
from functools import partial
from pathlib import Path

from polytrain.cli.allocator import reuse_freed_memory
from polytrain.cli.flags import (
    NO_FLAGS,
    Keys,
    NprocFlag,
    RecipeFlags,
    RecipeSource,
    on_replicas,
)
from polytrain.cli.messages import say
from polytrain.data.listing.folders import is_sheet
from polytrain.errors import PolytrainError
from polytrain.families.assembly import Training
from polytrain.families.common import outputs
from polytrain.families.common.settings import AUTO, Settings, flat, merged, nested
from polytrain.families.loading import follow_earlier_run, load_recipe
from polytrain.runs.record import config_text
from polytrain.storage.paths import starts_with
from polytrain.tuning.search import TIME_LIMIT, search
from polytrain.tuning.trial import Options, TrialJob
from polytrain.utils import durations

_HEADING = "# polytrain tune found these keys fastest on one machine.\n"
_TUNED = ("backend", "precision", "compile", "threads", "data.workers")


def tune(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    flags: RecipeFlags = NO_FLAGS,
    out: str | None = None,
    time_limit: str | None = None,
) -> None:
    """Time a recipe's step under each way to run it here, and give the flags of the fastest. It makes no run.

    Args:
        out: A YAML file to write the choice to, which `train --config` takes.
        time_limit: How long to go on trying, such as 15min. By default a little under five minutes.
    """
    file = None if out is None else Path(out).expanduser()
    if file is not None and file.exists() and not starts_with(file, _HEADING.encode()):
        raise PolytrainError(f"{file} exists, and tune did not write it. Choose another --out.")
    seconds = TIME_LIMIT if time_limit is None else durations.to_seconds(time_limit, "--time-limit")
    if seconds is None:
        raise PolytrainError(f"--time-limit is {time_limit}. Give a time, such as 90s or 15min.")
    values = merged(*flags.layers(settings))
    chosen, given = load_recipe(recipe, values), flat(values)
    # A recipe's file may list every key, so there a default does not count as a choice.
    tuned = {key: value for key, value in chosen.planner.given.items() if key in _TUNED and value is not None}
    fixed = {key: value for key, value in tuned.items() if value != "fp32" or key in given}
    found = search(partial(_job, recipe, values), fixed, None, seconds, progress=True)

    choice = {key: value for key, value in fixed.items() if key in given} | found.options
    keys = [f"{key}={str(value).lower()}" for key, value in choice.items() if key != "backend"]
    say(*str(found).split("\n"), "")
    if file is not None:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            # A fraction is text until the recipe has read it.
            read = flat(chosen.config.model_dump())
            numbers = {
                key: read[key] for key in given if isinstance(read.get(key), float) and given[key] != AUTO
            }
            saved = merged(values, nested(numbers | choice))
            file.write_text(_HEADING + config_text(saved), encoding="utf-8")
            say(f"The choice is saved. Train with --config {shlex.quote(str(file))}, or with its flags.")
        except OSError as error:
            say(f"Cannot write {file}: {error.strerror}. Use the flags.")
    say(f"The flags to use: {shlex.join(['--backend', found.options['backend'], *keys])}")


def _job(name: str, values: Settings, options: Options) -> TrialJob:
    recipe = load_recipe(name, values, nested({"eval.enabled": False, **options}))
    follow_earlier_run(recipe)
    training, config, usual = Training(recipe), recipe.config, recipe.data.workers
    reuse_freed_memory()
    trainer = training.trainer(phases=dict.fromkeys([*recipe.lifecycle.phases()][-1:], 0))
    steps = config.epochs * training.plan.steps_per_epoch if config.steps is None else config.steps
    workers = [{"data.workers": count} for count in (0, 2 * usual) if count != usual]
    return TrialJob(trainer, training.data, training.batching, steps, tuple(workers))


@on_replicas
def find_lr(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    flags: RecipeFlags = NO_FLAGS,
    out: str | None = None,
    nproc: NprocFlag = 1,
    min_lr: float = 1e-7,
    max_lr: float = 10.0,
    steps: int = 100,
) -> None:
    """Try a recipe at a rising learning rate, draw the loss, and suggest a rate. It makes no run.

    Args:
        out: The picture's file. By default RECIPE-lr.png.
        min_lr: The first rate, by default 1e-7.
        max_lr: The last rate, by default 10.
        steps: The most steps to take, by default 100.
    """
    chosen = load_recipe(recipe, *flags.layers(settings))
    picture = Path(out or f"{chosen.name}-lr.png").expanduser()
    if picture.suffix.lower() != ".png":
        raise PolytrainError(f"--out is the curve's picture, and {picture} is no PNG file. End it in .png.")
    if picture.exists() and not is_sheet(picture):
        raise PolytrainError(
            f"The curve would replace {picture}, which polytrain did not draw. Choose another --out."
        )
    training = Training(chosen)
    trainer = training.trainer()
    curve = trainer.find_lr(training.data, min_lr=min_lr, max_lr=max_lr, steps=steps, **training.batching)
    if trainer.strategy.rank == 0:
        outputs.save_sheet(picture, curve.draw())
        advice = "No rate is suggested" if curve.suggestion is None else f"Suggested: lr={curve.suggestion:g}"
        say(f"{advice} (the recipe has lr={chosen.config.lr:g}). The curve is in {picture}")
