"""`polytrain train`."""

import tempfile
import time
from itertools import count
from pathlib import Path
from typing import NamedTuple

from polytrain.cli import planning
from polytrain.cli.messages import say
from polytrain.cli.using import in_processes, overrides
from polytrain.data.io.files import SHEET_ENDING
from polytrain.data.listing import account
from polytrain.distributed import cluster
from polytrain.distributed.launcher import with_restarts
from polytrain.errors import PolytrainError
from polytrain.families.advice import advice
from polytrain.families.assembly import Training
from polytrain.families.common import outputs, settings
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.settings import Settings
from polytrain.families.loading import follow_earlier_run, load_recipe, read_settings, run_settings
from polytrain.families.splits import opening
from polytrain.runs.folder import CONFIG
from polytrain.runs.record import read_summary
from polytrain.state import Status
from polytrain.storage.paths import AnyPath
from polytrain.utils import lettering
from polytrain.utils.allocator import reuse_freed_memory

_DRY_RUN: Settings = {
    "steps": 3,
    "log_every": 1,
    "eval": {"max_batches": 2, "train_samples": 0, "every": None},
    "trackers": {"clearml": None, "wandb": None, "mlflow": None},
}


class Request(NamedTuple):
    recipe: str
    settings: tuple[str, ...]
    data: str | None
    backend: str | None
    out: str | None
    config: str | None
    resume: bool
    overwrite: bool
    dry_run: bool


def checked_recipe(request: Request) -> Recipe:
    if request.resume and request.out is None:
        raise PolytrainError("--resume needs the run to go on with. Add --out RUN.")
    if request.resume and request.overwrite:
        raise PolytrainError("--resume goes on with a run and --overwrite discards it. Choose one.")
    recipe = _recipe(request)
    if request.out is not None:
        outputs.require_no_data_in(request.out, recipe.config.data)
    return recipe


def train(request: Request, nproc: int, restarts: int = 0) -> None:
    recipe = checked_recipe(request)
    # A Python recipe may not pickle, so other processes build their own.
    built = recipe if nproc == 1 else None
    if request.dry_run:
        outputs.require_free_for_sheet(
            Path(recipe.name + SHEET_ENDING), "Rename it, or work in another folder."
        )
        with tempfile.TemporaryDirectory(prefix="polytrain-dry-run-") as folder:
            in_processes(run, request, built, folder, nproc=nproc)
        return
    out = request.out or _dated_folder(recipe.name)
    again = request._replace(out=out, resume=True, overwrite=False)
    with_restarts(
        lambda is_restart: in_processes(run, again if is_restart else request, built, out, nproc=nproc),
        restarts if nproc > 1 else 0,
    )


def _recipe(request: Request) -> Recipe:
    layers = [overrides(request.settings, request.data, request.backend), _DRY_RUN if request.dry_run else {}]
    if request.config is not None:
        layers.insert(0, read_settings(AnyPath.of(request.config)))
    if request.resume and request.out is not None and (AnyPath.of(request.out) / CONFIG).is_file():
        return load_recipe(request.recipe, *layers, under=_resumed_settings(AnyPath.of(request.out), layers))
    return load_recipe(request.recipe, *layers)


def _resumed_settings(run: AnyPath, layers: list[Settings]) -> Settings:
    """The run's own, except a `steps` that it has reached, which would leave nothing to do."""
    saved, stored = run_settings(run), read_settings(run / CONFIG)
    # Compiling and threads change the order of sums. Version 0.1.0, which had no `threads`, kept neither.
    if "threads" in stored and settings.merged(saved, *layers).get("backend") == stored.get("backend"):
        saved |= {
            "threads": stored["threads"],
            "compile": own if isinstance(own := stored.get("compile"), bool) else None,
        }
    if read_summary(run).get("status") == Status.FINISHED and saved.get("steps") is not None:
        del saved["steps"]
    return saved


def run(request: Request, built: Recipe | None, out: str) -> None:
    recipe = built or _recipe(request)
    follow_earlier_run(recipe, request.out if request.resume else None)
    training = Training(recipe)
    if not cluster.detect().rank:
        say(
            *account.as_lines(opening.report(recipe.config.data, recipe.account)),
            *lettering.legend(recipe.classes),
            *planning.summary(recipe),
        )
    # Those two are asked for where memory is short.
    if recipe.config.strategy != "fsdp" and recipe.config.accumulate != "auto":
        reuse_freed_memory()
    result = training.run(out, resume=request.resume, overwrite=request.overwrite)
    if cluster.detect().rank:
        return
    if request.dry_run:
        sheet = Path(recipe.name + SHEET_ENDING)
        training.save_sheet(sheet)
        say(f"The dry run passed, and left no run. Augmented samples: {sheet}")
        return
    if training.was_idle:
        say("No step was left to take, so the run and its settings are unchanged. Raise epochs to go on.")
    else:
        say(*advice(recipe, result, _command(request)))
    key = recipe.headline if recipe.headline in result.metrics else "train/loss"
    score = f": {key} {result.metrics[key]:.4f}" if key in result.metrics else ""
    say(f"{result.status.capitalize()} at step {result.step}{score}. The run is in {out}")


def _command(request: Request) -> list[str]:
    """One that starts such a run anew."""
    stored = str(AnyPath.of(request.out) / CONFIG) if request.resume and request.out else None
    flags = {"--data": request.data, "--config": stored or request.config, "--backend": request.backend}
    given = [part for flag, value in flags.items() if value is not None for part in (flag, value)]
    return ["polytrain", "train", request.recipe, *given, *request.settings]


def _dated_folder(name: str) -> str:
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if not Path(name).exists())
