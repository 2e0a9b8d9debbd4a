"""Takes a snapshot of a run, and puts a run back where a snapshot was taken."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polytrain.checkpoint import weights
from polytrain.checkpoint.snapshot import Snapshot, decode, encode
from polytrain.errors import PolytrainError, listing, warn
from polytrain.hooks.dispatch import offered_weights
from polytrain.native.models import type_name
from polytrain.native.optimizers import NativeOptimizer
from polytrain.runs.folder import METRICS, RunFolder
from polytrain.runs.places import Place
from polytrain.runs.record import plain
from polytrain.trackers.files import read_history

if TYPE_CHECKING:
    import numpy as np

    from polytrain.fitting import Fit

_COUNTERS = ("step", "epoch", "position", "samples", "phase", "evaluated_step", "skipped_steps", "metrics")


def take(fit: Fit) -> Snapshot:
    """Copy all that later steps change. Nothing random is stored, as each draw follows from the seed and step."""
    state, strategy = fit.state, fit.strategy
    current, hooks = strategy.weights(), copy.deepcopy(fit.hooks.state_dict())
    offered = offered_weights(hooks)
    contents = {
        **{name: getattr(state, name) for name in _COUNTERS},
        "unscored": fit.late.step is not None,
        "identity": _identity(fit),
        "backend": strategy.backend,
        "config": plain(state.config),
        "ledger": fit.ledger.state_dict(),
        "unlogged": state.logbook.pending,
        "hooks": hooks,
        "trained": {name: current[name] for name in offered},
        "optimizer": strategy.optimizer_state(),
    }
    arrays: dict[str, np.ndarray] = {}
    encoded = {key: encode(value, key, arrays) for key, value in contents.items()}
    return Snapshot(state.step, encoded, current | offered, arrays)


def restore(fit: Fit, snapshot: Snapshot) -> None:
    saved = decode(snapshot.state, snapshot.training)
    fit.strategy.set_weights(snapshot.weights | saved["trained"])
    fit.strategy.set_optimizer_state(saved["optimizer"])
    for name in _COUNTERS:
        setattr(fit.state, name, saved[name])
    fit.state.non_finite_streak = 0
    if saved.get("unscored"):
        fit.state.evaluated_step = None
        fit.state.request_evaluation()
    fit.state.logbook.pending = saved["unlogged"]
    fit.ledger.load_state_dict(saved["ledger"])
    fit.hooks.load_state_dict(saved["hooks"])


def open_run(fit: Fit, continues: bool) -> tuple[Snapshot | None, list[dict[str, float]]]:
    """On the chief: take the run's folder, and find the checkpoint to go on from and the log up to it."""
    folder, resume = fit.folder, fit.options.resume
    if folder is None:
        return _chosen(fit, resume), []
    snapshot = None if isinstance(resume, bool) else _chosen(fit, resume)
    folder.claim()
    if folder.holds_run() and fit.options.overwrite:
        folder.clear()
    elif not continues and resume is not True and not (resume and _is_inside(resume, folder)):
        folder.require_no_run()
    if resume is True and (snapshot := folder.store.latest()):
        _require_same_run(fit, snapshot, folder.location)
    folder.store.remove_partial()
    if snapshot is None:
        return None, []
    for step in folder.store.steps():
        if step > snapshot.step:
            warn(
                f"Going on from step {snapshot.step}, so step {step} is moved to {folder.store.set_aside(step)}."
            )
    return snapshot, read_history(folder.path / METRICS, snapshot.step)


def _chosen(fit: Fit, resume: Any) -> Snapshot:
    snapshot = weights.find_checkpoint(Place.of(resume))
    _require_same_run(fit, snapshot, os.fspath(resume))
    return snapshot


def _is_inside(resume: Any, folder: RunFolder) -> bool:
    inner = Place.of(resume)
    if inner.is_local and folder.place.is_local:
        return Path(inner.path).resolve().is_relative_to(Path(folder.location).resolve())
    return f"{inner}/".startswith(f"{folder.location}/")


def _identity(fit: Fit) -> dict[str, Any]:
    optimizers = (part.optimizer for part in fit.trainer.program.parts.values())
    names = (
        type_name(own.optimizer) if isinstance(own, NativeOptimizer) else type(own).__name__
        for own in optimizers
    )
    return plain(fit.identity | {"optimizer": ", ".join(names)})


def _require_same_run(fit: Fit, snapshot: Snapshot, location: str) -> None:
    saved, now = snapshot.state["identity"], _identity(fit)
    way_out = "Restore it, or start a new run from these weights with trainer.load (weights=RUN in a recipe)."
    for name in now:
        if saved.get(name) != now[name]:
            raise PolytrainError(
                f"Cannot resume {location}: its {name} was {saved.get(name)}, and is now {now[name]}. {way_out}"
            )
    report = weights.compare(snapshot.weights, fit.trainer.program.entries)
    if odd := [*report.mismatched, *report.missing, *report.unexpected]:
        raise PolytrainError(f"Cannot resume {location}: the model has changed, at {listing(odd)}. {way_out}")
