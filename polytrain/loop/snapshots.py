"""Takes a snapshot of a run, and puts a run back where a snapshot was taken."""

import copy
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from polytrain.checkpoint import format
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.data.loading import fingerprints
from polytrain.errors import PolytrainError, listing
from polytrain.hooks.internal import LoaderPlace, Scheduling
from polytrain.hooks.runner import HookRunner, averaged_weights, find
from polytrain.loop.plan import FitPlan
from polytrain.loop.run import Run
from polytrain.native.models import interface_of, type_name
from polytrain.native.optimizers import NativeOptimizer
from polytrain.optim.rules import stored_name
from polytrain.state import History
from polytrain.storage.values import decode, encode, plain
from polytrain.utils.origins import is_polytrains
from polytrain.utils.weight_names import LOSS_PREFIX, of_model, plain_name
from polytrain.version import __version__
from polytrain.weights import loading

_COUNTERS = ("step", "epoch", "position", "samples", "phase", "evaluated_step", "skipped_steps", "metrics")
_LIKE_A_WEIGHT = re.compile(
    r"(?:trained|optimizer|hooks/MovingAverage/averaged_weights|hooks/Evaluations/unscored/weights)/([^/]+)(?:/\w+)?"
)


def take(run: Run, plan: FitPlan, hooks: HookRunner, is_scoring: bool) -> Snapshot:
    """Copy all that later steps change. Nothing random is stored, as each draw follows from the seed and step."""
    state, strategy, program = run.state, run.strategy, run.program
    model = interface_of(program.model)
    hook_states = copy.deepcopy(hooks.state_dict())
    averaged = of_model(averaged_weights(hook_states))
    frozen = {} if plan.user_store else _stored_once(run, averaged)
    others = [name for name in of_model(model.entries()) if name not in frozen] if frozen else None
    weights = of_model(strategy.weight_shards(others))
    contents = {
        **{name: getattr(state, name) for name in _COUNTERS},
        "polytrain": __version__,
        "unscored": is_scoring,
        "identity": _identity(run, plan),
        "fingerprints": plan.fingerprints,
        "is_closing": state.due.finish or state.due.stop is not None,
        "backend": strategy.backend,
        "config": plain(state.config),
        "ledger": run.statistics.state_dict(),
        "unlogged": run.logger.pending,
        "hooks": hook_states,
        "trained": {name: weights[name] for name in averaged},
        "optimizer": strategy.optimizer_state(),
    }
    if program.auto_accumulate is not None:
        contents["micro_batch_size"] = program.auto_accumulate.size
    if shapes := strategy.traced_shapes():
        contents["traced_shapes"] = shapes
    if model.is_native:
        of_loss = [name for name in program.entries if name.startswith(LOSS_PREFIX)]
        contents["loss_weights"] = strategy.weights(of_loss)
        contents |= {"model_state": model.extra_state(), "given": run.given_settings.given}
    if plan.user_store is not None:
        # No folder of logs need outlive the process.
        contents |= {"history": state.history, "run_id": state.run_id}
    arrays: dict[str, np.ndarray] = {}
    encoded = {key: encode(value, key, arrays) for key, value in contents.items()}
    snapshot = Snapshot(state.step, encoded, weights | averaged, arrays)
    if frozen and plan.folder:
        return plan.folder.store.frozen.sharing(snapshot, frozen, strategy.weight_shards, strategy.rank)
    return snapshot


def _stored_once(run: Run, averaged: Collection[str]) -> dict[str, tuple[int, ...]]:
    """The shapes of the frozen weights that all of the run's checkpoints share."""
    model, wanted = interface_of(run.program.model), run.checkpoints and run.checkpoints.frozen_once
    if not (model.has_adapters() if wanted is None else wanted):
        return {}
    entries = of_model(model.entries())
    names = (name for name in run.program.frozen if name in entries and name not in averaged)
    return {
        name: entries[name].shape
        for name in names
        if not run.strategy.is_sharded or run.strategy.shard_rows(plain_name(name)) is not None
    }


def require_storable_hooks(hooks: HookRunner) -> None:
    """polytrain's hooks hold only what a checkpoint can, but for a native scheduler's state."""
    for hook in hooks:
        if isinstance(hook, Scheduling) or not is_polytrains(hook):
            with suppress(AttributeError):  # it may have no state until its first evaluation
                encode(hook.state_dict(), f"hooks/{type(hook).__name__}", {})


def require_storable(run: Run, hooks: HookRunner, has_stepped: bool) -> None:
    """Try the states that may hold anything: those of hooks, of a loader, and of a native optimizer and model."""
    strategy, program = run.strategy, run.program
    if not run.state.is_chief and not strategy.is_sharded:
        return
    require_storable_hooks(hooks)
    if has_stepped and (place := find(hooks, LoaderPlace)) is not None:
        encode(place.state_dict(), "hooks/LoaderPlace", {})
    if any(isinstance(part.optimizer, NativeOptimizer) for part in program.parts.values()):
        encode(strategy.optimizer_state(), "optimizer", {})
    encode(interface_of(program.model).extra_state(), "model_state", {})


def local_rows(run: Run, part: str, path: str, shape: tuple[int, ...]) -> range | None:
    """What a sharded strategy reads of a checkpoint's array. The state of a user's hook is read whole."""
    match = _LIKE_A_WEIGHT.fullmatch(path) if part == format.TRAINING else None
    name = plain_name(match[1] if match else path if part == format.WEIGHTS else "")
    entry = run.program.entries.get(name)
    return run.strategy.shard_rows(name) if entry is not None and entry.shape == shape else None


def restore(run: Run, plan: FitPlan, hooks: HookRunner, snapshot: Snapshot, history: History) -> None:
    state, strategy, program = run.state, run.strategy, run.program
    saved = decode(snapshot.state, snapshot.training)
    of_loss = saved.get("loss_weights", {})
    strategy.set_weights({name: weight for name, weight in of_loss.items() if name in program.entries})
    loading.resume(strategy, program, snapshot.weights | saved["trained"], saved.get("model_state", {}))
    if program.auto_accumulate is not None:
        program.auto_accumulate.size = saved.get("micro_batch_size")
    strategy.set_traced_shapes(saved.get("traced_shapes", ()))
    with run.given_settings.resuming(saved, state.steps_per_epoch, plan.has_user_hooks):
        strategy.set_optimizer_state(saved["optimizer"])
        hooks.load_state_dict(saved["hooks"])
    for name in _COUNTERS:
        setattr(state, name, saved[name])
    state.non_finite_streak, state.history = 0, saved.get("history", history)
    if plan.options.resume is True:
        state.run_id = saved.get("run_id", state.run_id)
    has_new_validation = not plan.validation.keys() <= saved["fingerprints"].keys()
    if saved["unscored"] or (has_new_validation and plan.triggers.is_finished()):
        state.evaluated_step = None
    if saved["unscored"]:
        state.request_evaluation()
    # The scores of a validation set that is left out now are still in the log.
    plan.fingerprints = saved["fingerprints"] | plan.fingerprints
    run.logger.pending = saved["unlogged"]
    run.statistics.load_state_dict(saved["ledger"])
    if (place := find(hooks, LoaderPlace)) is not None and not place.was_loaded:
        # An epoch is shorter once its batches are dealt out to several processes.
        if state.steps_per_epoch and state.position >= state.steps_per_epoch:
            state.end_epoch()
        place.warn_if_missing(state)


def _identity(run: Run, plan: FitPlan) -> dict[str, object]:
    names = (
        type_name(optimizer.optimizer) if isinstance(optimizer, NativeOptimizer) else stored_name(optimizer)
        for optimizer in (part.optimizer for part in run.program.parts.values())
    )
    return plain(plan.identity | {"optimizer": ", ".join(names)})


def require_same_run(run: Run, plan: FitPlan, snapshot: Snapshot, location: str) -> None:
    def saved(key: str) -> Any:
        return decode(snapshot.state.get(key, {}), snapshot.training)

    way_out = "Restore it, or start a new run from these weights with trainer.load (weights=RUN in a recipe)."
    for name, now in _identity(run, plan).items():
        if (before := snapshot.state["identity"].get(name)) != now:
            raise PolytrainError(
                f"Cannot resume {location}: its {name} was {before}, and is now {now}. {way_out}"
            )
    for name, before in saved("fingerprints").items():
        if fingerprints.differ(before, plan.fingerprints.get(name)):
            cause = (
                f"the {name} data is not what it was scored on. Restore it, or give the new data another name, as in "
                'val={"new": data}. For a new run, choose another folder.'
                if name
                else f"the training data is not what it was trained on. {way_out}"
            )
            raise PolytrainError(f"Cannot resume {location}: {cause}")
    entries = run.program.entries
    changed = [*loading.known_changes(run.program, snapshot.weights, saved("model_state"))]
    for name, weight in saved("loss_weights").items():
        if name in entries and weight.shape != entries[name].shape:
            changed.append(name)
    if changed:
        raise PolytrainError(
            f"Cannot resume {location}: the model has changed, at {listing(changed)}. {way_out}"
        )
