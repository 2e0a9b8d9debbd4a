"""`polytrain tune`."""

import shlex
from functools import partial
from pathlib import Path

from polytrain.cli.messages import say
from polytrain.errors import PolytrainError
from polytrain.families.assembly import Training
from polytrain.families.common import settings
from polytrain.families.common.planning import AUTO
from polytrain.families.common.settings import Settings
from polytrain.families.loading import follow_earlier_run, load_recipe, read_settings
from polytrain.runs.record import config_text
from polytrain.storage.paths import AnyPath
from polytrain.tuning.search import TIME_LIMIT, search
from polytrain.tuning.trial import Job, Options
from polytrain.utils import durations
from polytrain.utils.allocator import reuse_freed_memory

_HEADING = "# polytrain tune found these keys fastest on one machine.\n"
_TUNED = ("backend", "precision", "compile", "threads", "data.workers")


def tune(name: str, config: str | None, values: Settings, out: str | None, time_limit: str | None) -> None:
    file = None if out is None else Path(out).expanduser()
    if (
        file is not None
        and file.exists()
        and not (file.is_file() and file.read_bytes().startswith(_HEADING.encode()))
    ):
        raise PolytrainError(f"{file} exists, and tune did not write it. Choose another --out.")
    seconds = TIME_LIMIT if time_limit is None else durations.to_seconds(time_limit, "--time-limit")
    if seconds is None:
        raise PolytrainError(f"--time-limit is {time_limit}. Give a time, such as 90s or 15min.")
    values = settings.merged({} if config is None else read_settings(AnyPath.of(config)), values)
    recipe = load_recipe(name, values)
    fixed = {key: own for key, own in recipe._chosen.items() if key in _TUNED and _is_set(key, own, values)}
    found = search(partial(_job, name, values), fixed, None, seconds, progress=True)

    choice = {key: own for key, own in fixed.items() if key in settings.flat(values)} | found.options
    keys = [f"{key}={str(value).lower()}" for key, value in choice.items() if key != "backend"]
    say(*str(found).split("\n"), "")
    if file is not None:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            # A fraction is text until the recipe has read it.
            given, read = settings.flat(values), settings.flat(recipe.config.model_dump())
            numbers = {
                key: read[key] for key in given if isinstance(read.get(key), float) and given[key] != AUTO
            }
            tuned = settings.merged(values, settings.nested(numbers | choice))
            file.write_text(_HEADING + config_text(tuned), encoding="utf-8")
            say(f"The choice is saved. Train with --config {shlex.quote(str(file))}, or with its flags.")
        except OSError as error:
            say(f"Cannot write {file}: {error.strerror}. Use the flags.")
    say(f"The flags to use: {shlex.join(['--backend', found.options['backend'], *keys])}")


def _is_set(key: str, value: object, values: Settings) -> bool:
    """A recipe's file may list every key, so there a default does not count as a choice."""
    return value is not None and (value != "fp32" or key in settings.flat(values))


def _job(name: str, values: Settings, options: Options) -> Job:
    recipe = load_recipe(name, values, settings.nested({"eval.enabled": False, **options}))
    follow_earlier_run(recipe, None)
    training, config = Training(recipe), recipe.config
    reuse_freed_memory()
    trainer = training.trainer(phases=dict.fromkeys([*recipe.phases()][-1:], 0))
    steps = config.epochs * training.plan.steps_per_epoch if config.steps is None else config.steps
    workers = [{"data.workers": count} for count in (0, 2 * recipe.workers) if count != recipe.workers]
    arguments = {"batch_size": config.batch_size, "drop_last": training.drop_last}
    return Job(trainer, training.data, arguments, steps, tuple(workers))
