"""`polytrain train` and `polytrain submit`."""

import re
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, NamedTuple

from cyclopts import Parameter

from polytrain.cli import planning
from polytrain.cli.allocator import reuse_freed_memory
from polytrain.cli.flags import (
    NO_FLAGS,
    Keys,
    NprocFlag,
    RecipeFlags,
    RecipeSource,
    as_replica,
)
from polytrain.cli.messages import say
from polytrain.data.listing.folders import SHEET_ENDING
from polytrain.distributed import cluster
from polytrain.distributed.launcher import launch, with_restarts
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

_DRY_RUN: Settings = {
    "steps": 3,
    "log_every": 1,
    "eval": {"max_batches": 2, "train_samples": 0, "every": None},
    "trackers": {"clearml": None, "wandb": None, "mlflow": None},
}


class Request(NamedTuple):
    """What was asked for, in a form that other processes can be given."""

    recipe: str
    settings: tuple[str, ...]
    flags: RecipeFlags
    out: str | None
    resume: bool
    overwrite: bool = False
    dry_run: bool = False


def train(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    flags: RecipeFlags = NO_FLAGS,
    out: str | None = None,
    nproc: NprocFlag = 1,
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    restarts: int = 0,
) -> None:
    """Train a recipe.

    Args:
        out: The run's folder, or an s3:// or gs:// address. By default a dated folder under runs/.
        resume: Go on from the last checkpoint in --out, with that run's settings.
        overwrite: Replace the run in --out.
        dry_run: Take a few steps, evaluate, save, draw a sheet of augmented samples, and leave no run.
        restarts: With --nproc, how many times to resume after a process was killed or has hung.
    """
    request = Request(recipe, settings, flags, out, resume, overwrite, dry_run)
    checked = _checked_recipe(request)

    def start(request: Request, folder: str) -> None:
        # A Python recipe may not pickle, so other processes build their own.
        launch(as_replica, run, request, checked if nproc == 1 else None, folder, nproc=nproc)

    if dry_run:
        outputs.require_free_for_sheet(Path(checked.name + SHEET_ENDING), "Rename it, or work elsewhere.")
        with tempfile.TemporaryDirectory(prefix="polytrain-dry-run-") as folder:
            start(request, folder)
        return
    folder = out or _dated_folder(checked.name)
    again = request._replace(out=folder, resume=True, overwrite=False)
    with_restarts(lambda is_restart: start(again if is_restart else request, folder), restarts * (nproc > 1))


def submit(
    recipe: RecipeSource,
    /,
    *settings: Keys,
    out: str,
    flags: RecipeFlags = NO_FLAGS,
    resume: bool = False,
    nproc: NprocFlag = 1,
    nodes: int = 1,
    gpus: int | None = None,
    cpus: int | None = None,
    time_limit: str = "1h",
    partition: str | None = None,
    sbatch: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    restarts: int = 10,
    local: bool = False,
    wait: bool = False,
) -> None:
    """Train a recipe as a Slurm job, which is saved and requeued when it is preempted or its time is up.

    Args:
        out: The run's folder, which all nodes must share, or an s3:// or gs:// address.
        resume: Go on with the run that --out holds.
        nodes: How many nodes to take.
        gpus: How many GPUs to take on each node.
        cpus: How many cores each process gets.
        time_limit: How long the job runs before it is requeued, such as 12h. By default 1h.
        partition: Slurm's partition.
        sbatch: A further option of sbatch, such as --sbatch account=vision. It may be repeated.
        restarts: How many times to requeue for the time limit, and how many for a lost process. By default 10.
        local: Run the job on this machine, to try it.
        wait: Wait until the job has ended.
    """
    request, folder = Request(recipe, settings, flags, out, resume), AnyPath.of(out)
    # A requeued job must resume, so it cannot tell another run from its own.
    if contents.is_run(folder) and not resume:
        raise PolytrainError(f"{folder} already holds a run. Go on with --resume, or choose another folder.")
    _checked_recipe(request)
    further = {}
    for option in sbatch or ():
        if not (parts := re.fullmatch(r"([a-z][a-z-]*)(?:=(.+))?", option)):
            raise PolytrainError(f"--sbatch is {option!r}. Write it as NAME=VALUE, such as account=vision.")
        further[parts[1]] = parts[2] or True
    # submitit keeps the request beside its logs.
    is_shareable = redacted(text := repr(request)) == text
    logs = Path(folder.path, "slurm") if folder.is_local and is_shareable else Path("slurm")
    job = slurm.submit(
        partial(as_replica, run, request._replace(resume=True), None, out),
        logs=logs,
        nproc=nproc,
        nodes=nodes,
        time_limit=time_limit,
        restarts=restarts,
        local=local,
        gpus_per_node=gpus,
        cpus_per_task=cpus,
        slurm_partition=partition,
        slurm_additional_parameters=further or None,
    )
    say(f"Submitted job {job.job_id}. Its output goes to {logs}, and the run to {folder}")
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
    layers, saved = [*request.flags.layers(request.settings), _DRY_RUN if request.dry_run else {}], None
    if request.resume and request.out is not None and (AnyPath.of(request.out) / CONFIG).is_file():
        saved = resumed_settings(AnyPath.of(request.out), merged(*layers))
    return load_recipe(request.recipe, *layers, under=saved)


def _command(request: Request) -> list[str]:
    """One that starts such a run anew."""
    stored = str(AnyPath.of(request.out) / CONFIG) if request.resume and request.out else None
    flags = vars(request.flags) | ({"config": stored} if stored else {})
    given = [part for flag, value in flags.items() if value is not None for part in (f"--{flag}", value)]
    return ["polytrain", "train", request.recipe, *given, *request.settings]


def _dated_folder(name: str) -> str:
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if not Path(name).exists())
