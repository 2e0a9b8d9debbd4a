"""Takes a run's folder and its store, and finds the checkpoint that the run goes on from."""

import os
from functools import partial
from typing import Any

from polytrain.checkpoint.base import latest
from polytrain.checkpoint.checked import CheckedStore
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.checkpoint.store import FolderStore, Reader, read_checkpoint
from polytrain.distributed import cluster, sharded_runs
from polytrain.distributed.replicas import is_sharded, on_chief
from polytrain.errors import PolytrainError, warn
from polytrain.loop.context import FitContext
from polytrain.loop.resume import own_rows, require_same_run
from polytrain.native.models import NativeModel
from polytrain.runs import record
from polytrain.runs.folder import METRICS, SCRIPT, RunFolder
from polytrain.state import Status
from polytrain.step.splitting import AUTO
from polytrain.storage.paths import AnyPath
from polytrain.storage.writing import patiently
from polytrain.trackers.files import read_history
from polytrain.utils.background import in_thread
from polytrain.weights import reading

UNFINISHED = "unfinished"
"""The status in the summary of a run that has not said how it ended. It stays true if the run is killed."""

Opened = tuple[Snapshot | None, list[dict[str, float]]]


def open_run(fit: FitContext, previous: FitContext | None) -> Opened:
    """The checkpoint to go on from, and the folder's log up to it."""
    if not is_sharded(fit.strategy) or (fit.user_store is not None and fit.options.resume is True):
        return on_chief(fit.strategy, lambda: _open_on_chief(fit, previous, read_checkpoint))
    history, snapshot = sharded_runs.read_together(
        fit.strategy, partial(own_rows, fit), lambda read: _open_on_chief(fit, previous, read)[1]
    )
    return snapshot, history


def _open_on_chief(fit: FitContext, previous: FitContext | None, read: Reader) -> Opened:
    """Refusals come before deletions."""
    folder, resume = fit.folder, fit.options.resume
    snapshot = _chosen(fit, resume, read) if resume and resume is not True else None
    if fit.user_store is not None:
        _check_user_store(fit, fit.user_store, previous)
    goes_on = folder is None or _claim_folder(fit, folder, previous)
    if fit.user_store is not None and fit.options.overwrite:
        for step in fit.user_store.steps():
            fit.user_store.delete(step)
    if resume is True and (store := fit.store) is not None:
        load = (lambda step: read(store.at(step), True)) if isinstance(store, FolderStore) else store.load
        if snapshot := latest(store.steps(), load):
            require_same_run(fit, snapshot, fit.user_store.name if fit.user_store else str(fit.trainer.out))
    fit.is_provisional = goes_on and fit.store is not None and bool(fit.store.steps())
    if folder is None:
        return snapshot, []
    if fit.is_provisional:
        folder.writer.withheld = folder.path
    folder.take_over_records()
    folder.on_remade, fit.logger.folder = fit.state.request_checkpoint, folder
    with folder.reaching():
        folder.store.remove_partial()
    if snapshot is None:
        return None, []
    return snapshot, read_history(folder.path / METRICS, snapshot.step)


def commit(fit: FitContext, first_step: int) -> None:
    """On the chief: from here on, the stored run is the one that goes on from `first_step`."""
    fit.is_provisional = False
    stores: list[Any] = [fit.user_store, fit.folder.store if fit.folder else None]
    for store in filter(None, stores):
        for step in store.steps():
            if step > first_step:
                warn(f"Going on from step {first_step}, so step {step} is moved to {store.set_aside(step)}.")
    if (folder := fit.folder) is not None:
        folder.writer.withheld = None
        with folder.reaching():
            patiently(folder.writer.catch_up)
        fit.starts.update(folder.starts())


def _check_user_store(fit: FitContext, store: CheckedStore, previous: FitContext | None) -> None:
    # Asked from another thread, as saves are made, so that a store that allows only one fails before training.
    steps = in_thread(store.steps).result()
    is_same = (
        previous is not None and previous.user_store is not None and previous.user_store.store is store.store
    )
    if steps and not (is_same or fit.options.resume is True or fit.options.overwrite):
        raise PolytrainError(
            f"{store} already holds a run, up to step {steps[-1]}. Go on with it with resume=True, replace it with "
            "overwrite=True, or give an empty store."
        )
    if steps and is_same and not fit.options.overwrite:
        last = latest(steps, store.load)
        is_other = last is not None and last.state.get("run_id", fit.state.run_id) != fit.state.run_id
        if is_other or (steps[-1] > fit.state.step and not fit.options.resume):
            raise _taken_over(str(store), is_other)


def _taken_over(place: str, is_other_run: bool) -> PolytrainError:
    if is_other_run:
        return PolytrainError(
            f"{place} holds another run than this Trainer's. Set trainer.out or trainer.checkpoint to another place, or "
            "replace that run with overwrite=True. To go on with that run, make a new Trainer."
        )
    return PolytrainError(
        f"{place} has been trained further since this Trainer's last fit. Go on from there with resume=True, replace it "
        "with overwrite=True, or set trainer.out or trainer.checkpoint to another place."
    )


def _claim_folder(fit: FitContext, folder: RunFolder, previous: FitContext | None) -> bool:
    """Tells whether this goes on with a run that the folder holds."""
    folder.claim(may_be_restarted=bool(fit.options.resume) and cluster.may_be_restarted())
    if not folder.holds_run:
        return False
    resume, summary = fit.options.resume, record.read_summary(folder.root)
    if resume is True:
        _require_same_store(fit, folder, summary)
    resumes_here = resume and (resume is True or AnyPath.of(resume).is_inside(folder.root))
    if (previous is not None or resumes_here) and not fit.options.overwrite:
        starts = folder.starts()
        if previous is not None and starts and starts[-1] not in fit.starts:
            is_other = starts[-1].run_id != fit.state.run_id
            # A resume in a folder that this Trainer has not used yet is a new Trainer's.
            if not resumes_here or (
                is_other and previous.folder and previous.folder.location == folder.location
            ):
                raise _taken_over(folder.location, is_other)
        if resumes_here:
            fit.starts.update(starts)
        return True
    never_began = (summary.get("status"), summary.get("step")) == (
        Status.FAILED,
        0,
    ) and not folder.store.steps()
    if not fit.options.overwrite and not never_began:
        raise PolytrainError(
            f"{folder.location} already holds a run. Go on with it with --resume (resume=True), replace it with "
            "--overwrite (overwrite=True), or choose another folder."
        )
    # A run can be repeated by its own copy of the script.
    folder.clear(sparing=SCRIPT if record.script() == (folder.path / SCRIPT).resolve() else None)
    return False


def _require_same_store(fit: FitContext, folder: RunFolder, summary: dict[str, Any]) -> None:
    """A resume that looked in the wrong store would start afresh, or from another run, and cut the log back."""
    earlier, steps = summary.get("checkpoint_store"), fit.user_store.steps() if fit.user_store else []
    if fit.user_store is not None and folder.store.steps() and not (earlier and steps):
        raise PolytrainError(
            f"{folder.location} keeps its checkpoints in its own folder, and not in {fit.user_store.name}. Leave "
            f"`checkpoint` out, or pass resume={folder.location!r} to go on from them with an empty store."
        )
    was_saved = summary.get("status") not in (UNFINISHED, Status.RUNNING, Status.FAILED)
    if earlier and (fit.user_store is None or (was_saved and not steps)):
        raise PolytrainError(
            f"{folder.location} saved its checkpoints in a store of the class {earlier}, which this Trainer was not "
            "given. Pass that store as `checkpoint`, or start again with overwrite=True."
        )


def _chosen(fit: FitContext, resume: Any, read: Reader) -> Snapshot:
    snapshot = reading.find_checkpoint(AnyPath.of(resume), read=read)
    require_same_run(fit, snapshot, os.fspath(resume))
    return snapshot


def settings(fit: FitContext) -> dict[str, Any]:
    """The configuration of a run that no recipe made."""
    trainer, program, options, identity = fit.trainer, fit.program, fit.options, fit.identity
    values = {
        "model": type(program.model.root if isinstance(program.model, NativeModel) else program.model).__name__,
        "loss": type(program.loss).__name__,
        "optimizer": repr(program.optimizer or program.optimizers),
        "backend": fit.strategy.backend,
        "precision": program.precision.name,
        **{key: getattr(program, key) for key in ("accumulate", "clip_norm", "compile")},
        **({"accumulate": AUTO} if program.auto_accumulate else {}),
        **{
            key: getattr(options, key)
            for key in ("epochs", "steps", "eval_every", "log_every", "checkpoint_every")
        },
        **{key.replace(" ", "_"): value for key, value in identity.items()},
        "phases": trainer.phases,
    }
    return values | ({"classes": classes} if (classes := program.classes) else {})
