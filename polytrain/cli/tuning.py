"""`polytrain tune` and `polytrain find-lr`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from polytrain.cli.messages import say
from polytrain.cli.request import Request
from polytrain.data.io.files import is_sheet
from polytrain.errors import PolytrainError
from polytrain.families.assembly import Training
from polytrain.families.common import outputs, settings
from polytrain.families.common.settings import AUTO, Settings
from polytrain.families.loading import follow_earlier_run, load_recipe
from polytrain.runs.record import config_text
from polytrain.storage.paths import starts_with
from polytrain.tuning.search import TIME_LIMIT, search
from polytrain.tuning.trial import Job, Options
from polytrain.utils import durations
from polytrain.utils.allocator import reuse_freed_memory

_HEADING = "# polytrain tune found these keys fastest on one machine.\n"
_TUNED = ("backend", "precision", "compile", "threads", "data.workers")


def tune(request: Request, time_limit: str | None) -> None:
    file = None if request.out is None else Path(request.out).expanduser()
    if file is not None and file.exists() and not starts_with(file, _HEADING.encode()):
        raise PolytrainError(f"{file} exists, and tune did not write it. Choose another --out.")
    seconds = TIME_LIMIT if time_limit is None else durations.to_seconds(time_limit, "--time-limit")
    if seconds is None:
        raise PolytrainError(f"--time-limit is {time_limit}. Give a time, such as 90s or 15min.")
    values = settings.merged(*request.layers())
    recipe, given = load_recipe(request.recipe, values), settings.flat(values)
    # A recipe's file may list every key, so there a default does not count as a choice.
    chosen = {key: value for key, value in recipe.planner.given.items() if key in _TUNED and value is not None}
    fixed = {key: value for key, value in chosen.items() if value != "fp32" or key in given}
    found = search(partial(_job, request.recipe, values), fixed, None, seconds, progress=True)

    choice = {key: value for key, value in fixed.items() if key in given} | found.options
    keys = [f"{key}={str(value).lower()}" for key, value in choice.items() if key != "backend"]
    say(*str(found).split("\n"), "")
    if file is not None:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            # A fraction is text until the recipe has read it.
            read = settings.flat(recipe.config.model_dump())
            numbers = {
                key: read[key] for key in given if isinstance(read.get(key), float) and given[key] != AUTO
            }
            tuned = settings.merged(values, settings.nested(numbers | choice))
            file.write_text(_HEADING + config_text(tuned), encoding="utf-8")
            say(f"The choice is saved. Train with --config {shlex.quote(str(file))}, or with its flags.")
        except OSError as error:
            say(f"Cannot write {file}: {error.strerror}. Use the flags.")
    say(f"The flags to use: {shlex.join(['--backend', found.options['backend'], *keys])}")


def _job(name: str, values: Settings, options: Options) -> Job:
    recipe = load_recipe(name, values, settings.nested({"eval.enabled": False, **options}))
    follow_earlier_run(recipe)
    training, config, usual = Training(recipe), recipe.config, recipe.data.workers
    reuse_freed_memory()
    trainer = training.trainer(phases=dict.fromkeys([*recipe.lifecycle.phases()][-1:], 0))
    steps = config.epochs * training.plan.steps_per_epoch if config.steps is None else config.steps
    workers = [{"data.workers": count} for count in (0, 2 * usual) if count != usual]
    return Job(trainer, training.data, training.batching, steps, tuple(workers))


def find_lr(request: Request, options: dict[str, Any]) -> None:
    recipe = load_recipe(request.recipe, *request.layers())
    picture = Path(request.out or f"{recipe.name}-lr.png").expanduser()
    if picture.suffix.lower() != ".png":
        raise PolytrainError(f"--out is the curve's picture, and {picture} is no PNG file. End it in .png.")
    if picture.exists() and not is_sheet(picture):
        raise PolytrainError(
            f"The curve would replace {picture}, which polytrain did not draw. Choose another --out."
        )
    training = Training(recipe)
    trainer = training.trainer()
    curve = trainer.find_lr(training.data, **training.batching, **options)
    if trainer.strategy.rank == 0:
        outputs.save_sheet(picture, curve.draw())
        advice = "No rate is suggested" if curve.suggestion is None else f"Suggested: lr={curve.suggestion:g}"
        say(f"{advice} (the recipe has lr={recipe.config.lr:g}). The curve is in {picture}")
