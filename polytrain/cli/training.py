"""`polytrain train`."""

import json
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from polytrain.cli.using import in_processes, overrides
from polytrain.distributed import cluster
from polytrain.errors import PolytrainError
from polytrain.families.assembly import Training
from polytrain.families.loading import load_recipe, read_settings, run_settings
from polytrain.families.recipe import Recipe
from polytrain.families.settings import Settings
from polytrain.runs.folder import CONFIG, SUMMARY
from polytrain.runs.places import Place

_DRY_RUN: Settings = {
    "steps": 3,
    "log_every": 1,
    "eval": {"max_batches": 2, "train_samples": 0, "every": None},
    "trackers": {"clearml": None},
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


def train(request: Request, nproc: int) -> None:
    if request.resume and request.out is None:
        raise PolytrainError("--resume needs the run to go on with. Add --out RUN.")
    if request.resume and request.overwrite:
        raise PolytrainError("--resume goes on with a run and --overwrite discards it. Choose one.")
    recipe = _recipe(request)
    if request.dry_run:
        with tempfile.TemporaryDirectory(prefix="polytrain-dry-run-") as folder:
            in_processes(_run, request, folder, nproc=nproc)
    else:
        in_processes(_run, request, request.out or _dated_folder(recipe.name), nproc=nproc)


def _recipe(request: Request) -> Recipe:
    layers = [overrides(request.settings, request.data, request.backend), _DRY_RUN if request.dry_run else {}]
    if request.config is not None:
        layers.insert(0, read_settings(Place.of(request.config)))
    if request.resume and request.out is not None and (Place.of(request.out) / CONFIG).is_file():
        return load_recipe(request.recipe, *layers, under=_resumed_settings(Place.of(request.out)))
    return load_recipe(request.recipe, *layers)


def _resumed_settings(run: Place) -> Settings:
    """The run's own, except a `steps` that it has reached, which would leave nothing to do."""
    saved = run_settings(run)
    with suppress(OSError, ValueError, KeyError):
        if json.loads((run / SUMMARY).read())["status"] == "finished" and saved.get("steps") is not None:
            del saved["steps"]
    return saved


def _run(request: Request, out: str) -> None:
    recipe = _recipe(request)
    training = Training(recipe)
    result = training.run(out, resume=request.resume, overwrite=request.overwrite)
    if cluster.detect().rank:
        return
    if request.dry_run:
        sheet = Path(f"{recipe.name}-samples.png")
        training.save_sheet(sheet)
        print(f"The dry run passed, and left no run. Augmented samples: {sheet}")
        return
    key = recipe.headline if recipe.headline in result.metrics else "train/loss"
    score = f": {key} {result.metrics[key]:.4f}" if key in result.metrics else ""
    print(f"{result.status.capitalize()} at step {result.step}{score}. The run is in {out}")


def _dated_folder(name: str) -> str:
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if not Path(name).exists())
