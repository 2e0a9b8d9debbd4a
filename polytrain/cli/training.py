"""`polytrain train` and `polytrain submit`."""

import re
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Any

from polytrain.cli import planning
from polytrain.cli.messages import say
from polytrain.cli.request import Request, as_replica, in_processes
from polytrain.data.io.files import SHEET_ENDING
from polytrain.distributed import cluster
from polytrain.distributed.launcher import with_restarts
from polytrain.errors import PolytrainError, RunFailed
from polytrain.families.advice import advice
from polytrain.families.assembly import Training
from polytrain.families.common import outputs
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.settings import Settings, merged
from polytrain.families.loading import follow_earlier_run, load_recipe, resumed_settings
from polytrain.integrations import slurm
from polytrain.runs.folder import CONFIG
from polytrain.runs.redaction import redacted
from polytrain.storage import contents
from polytrain.storage.paths import AnyPath
from polytrain.utils.allocator import reuse_freed_memory

_DRY_RUN: Settings = {
    "steps": 3,
    "log_every": 1,
    "eval": {"max_batches": 2, "train_samples": 0, "every": None},
    "trackers": {"clearml": None, "wandb": None, "mlflow": None},
}


def train(request: Request, nproc: int, restarts: int = 0) -> None:
    recipe = _checked_recipe(request)
    # A Python recipe may not pickle, so other processes build their own.
    built = recipe if nproc == 1 else None
    if request.dry_run:
        outputs.require_free_for_sheet(Path(recipe.name + SHEET_ENDING), "Rename it, or work elsewhere.")
        with tempfile.TemporaryDirectory(prefix="polytrain-dry-run-") as folder:
            in_processes(run, request, built, folder, nproc=nproc)
        return
    out = request.out or _dated_folder(recipe.name)
    again = request._replace(out=out, resume=True, overwrite=False)
    with_restarts(
        lambda is_restart: in_processes(run, again if is_restart else request, built, out, nproc=nproc),
        restarts if nproc > 1 else 0,
    )


def submit(request: Request, options: dict[str, Any], sbatch: list[str], wait: bool) -> None:
    assert request.out is not None
    out = AnyPath.of(request.out)
    # A requeued job must resume, so it cannot tell another run from its own.
    if contents.is_run(out) and not request.resume:
        raise PolytrainError(f"{out} already holds a run. Go on with --resume, or choose another folder.")
    _checked_recipe(request)
    for option in sbatch:
        if not re.fullmatch(r"[a-z][a-z-]*(=.+)?", option):
            raise PolytrainError(f"--sbatch is {option!r}. Write it as NAME=VALUE, such as account=vision.")
    pairs = (option.partition("=") for option in sbatch)
    options["slurm_additional_parameters"] = {name: value or True for name, _, value in pairs} or None
    # submitit keeps the request beside its logs.
    is_shareable = redacted(text := repr(request)) == text
    logs = Path(out.path, "slurm") if out.is_local and is_shareable else Path("slurm")
    arguments = request._replace(resume=True), None, request.out
    job = slurm.submit(as_replica, run, arguments, logs=logs, **options)
    say(f"Submitted job {job.job_id}. Its output goes to {logs}, and the run to {out}")
    if wait:
        try:
            job.results()
        except RuntimeError:
            raise RunFailed(f"Job {job.job_id} failed. Its output is in {logs}") from None
        say(f"Job {job.job_id} has finished.")


def run(request: Request, built: Recipe | None, out: str) -> None:
    recipe = built or _recipe(request)
    follow_earlier_run(recipe, request.out if request.resume else None)
    training = Training(recipe)
    if not cluster.detect().rank:
        say(*recipe.data.kept_split.file_lines(), *planning.summary(recipe.planner))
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
    if result.was_idle:
        say("No step was left to take, so the run and its settings are unchanged. Raise epochs to go on.")
    else:
        say(*advice(recipe, result, _command(request)))
    key = recipe.headline if recipe.headline in result.metrics else "train/loss"
    score = f": {key} {result.metrics[key]:.4f}" if key in result.metrics else ""
    say(f"{result.status.capitalize()} at step {result.step}{score}. The run is in {out}")


def _checked_recipe(request: Request) -> Recipe:
    if request.resume and request.out is None:
        raise PolytrainError("--resume needs the run to go on with. Add --out RUN.")
    if request.resume and request.overwrite:
        raise PolytrainError("--resume goes on with a run and --overwrite discards it. Choose one.")
    recipe = _recipe(request)
    if request.out is not None:
        outputs.require_no_data_in(request.out, recipe.config.data)
    return recipe


def _recipe(request: Request) -> Recipe:
    layers, saved = [*request.layers(), _DRY_RUN if request.dry_run else {}], None
    if request.resume and request.out is not None and (AnyPath.of(request.out) / CONFIG).is_file():
        saved = resumed_settings(AnyPath.of(request.out), merged(*layers))
    return load_recipe(request.recipe, *layers, under=saved)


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
