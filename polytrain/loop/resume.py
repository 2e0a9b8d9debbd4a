"""Takes a snapshot of a run, and puts a run back where a snapshot was taken."""

import copy
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from polytrain.checkpoint import format
from polytrain.checkpoint.snapshot import Snapshot, decode, encode
from polytrain.data.loading import fingerprints
from polytrain.distributed.replicas import is_sharded, own_weights
from polytrain.errors import PolytrainError, listing
from polytrain.hooks.base import OLD_AVERAGE_KEY, Hook
from polytrain.hooks.runner import averaged_weights
from polytrain.loop.context import FitContext
from polytrain.native.models import NativeModel, entries_of, type_name
from polytrain.native.optimizers import NativeOptimizer
from polytrain.optim.rules import stored_name
from polytrain.runs.record import plain
from polytrain.utils.weight_names import LOSS_PREFIX, of_model, plain_name
from polytrain.weights import loading

_COUNTERS = ("step", "epoch", "position", "samples", "phase", "evaluated_step", "skipped_steps", "metrics")
_LIKE_A_WEIGHT = re.compile(
    r"(?:trained|optimizer|hooks/MovingAverage/averaged_weights|hooks/Evaluations/unscored/weights)/([^/]+)(?:/\w+)?"
)


def take(fit: FitContext, is_unscored: bool, frozen_once: bool | None) -> Snapshot:
    """Copy all that later steps change. Nothing random is stored, as each draw follows from the seed and step."""
    state, strategy, program = fit.state, fit.strategy, fit.program
    hooks = copy.deepcopy(fit.hooks.state_dict())
    averaged, frozen, others = of_model(averaged_weights(hooks)), {}, None
    if fit.user_store is None and (_has_adapters(program.model) if frozen_once is None else frozen_once):
        entries = of_model(entries_of(program.model))
        frozen = {
            name: entries[name].shape
            for name in program.frozen
            if name in entries
            and name not in averaged
            and (not is_sharded(strategy) or _rows(strategy, name) is not None)
        }
        others = [name for name in entries if name not in frozen]
    current = of_model(own_weights(strategy, others if frozen else None))
    contents = {
        **{name: getattr(state, name) for name in _COUNTERS},
        "unscored": is_unscored,
        "identity": _identity(fit),
        "fingerprints": fit.fingerprints,
        "is_closing": state.due.finish or state.due.stop is not None,
        "backend": strategy.backend,
        "config": plain(state.config),
        "ledger": fit.statistics.state_dict(),
        "unlogged": fit.logger.pending,
        "hooks": hooks,
        "trained": {name: current[name] for name in averaged},
        "optimizer": strategy.optimizer_state(),
    }
    if program.auto_accumulate is not None:
        contents["micro_batch_size"] = program.auto_accumulate.size
    if hasattr(strategy, "traced_shapes"):
        contents["traced_shapes"] = strategy.traced_shapes()
    if isinstance(program.model, NativeModel):
        contents |= {
            "loss_weights": strategy.weights(
                [name for name in program.entries if name.startswith(LOSS_PREFIX)]
            ),
            "model_state": program.model.extra_state(),
            "given": fit.given_settings.given,
        }
    if fit.user_store is not None:
        # No folder of logs need outlive the process.
        contents |= {"history": state.history, "run_id": state.run_id}
    arrays: dict[str, np.ndarray] = {}
    encoded = {key: encode(value, key, arrays) for key, value in contents.items()}
    snapshot = Snapshot(state.step, encoded, current | averaged, arrays)
    return (
        fit.folder.store.frozen.sharing(snapshot, frozen, partial(own_weights, strategy), strategy.rank)
        if frozen and fit.folder
        else snapshot
    )


def require_storable_hooks(hooks: Iterable[Hook]) -> None:
    for hook in hooks:
        try:
            state = hook.state_dict()
        except AttributeError:  # it may have no state until its first evaluation
            continue
        encode(state, f"hooks/{type(hook).__name__}", {})


def require_storable(fit: FitContext) -> None:
    """Try the state of a native optimizer and model, which may hold anything."""
    strategy, program = fit.strategy, fit.program
    if not fit.state.is_chief and not is_sharded(strategy):
        return
    if any(isinstance(part.optimizer, NativeOptimizer) for part in program.parts.values()):
        encode(strategy.optimizer_state(), "optimizer", {})
    if isinstance(program.model, NativeModel):
        encode(program.model.extra_state(), "model_state", {})


def _rows(strategy: Any, name: str) -> range | None:
    return strategy.shard_rows(plain_name(name))


def own_rows(fit: FitContext, part: str, path: str, shape: tuple[int, ...]) -> range | None:
    """What a sharded strategy reads of a checkpoint's array. The state of a user's hook is read whole."""
    match = _LIKE_A_WEIGHT.fullmatch(path) if part == format.TRAINING else None
    name = plain_name(match[1] if match else path if part == format.WEIGHTS else "")
    entry = fit.program.entries.get(name)
    return _rows(fit.strategy, name) if entry is not None and entry.shape == shape else None


def _has_adapters(model: Any) -> bool:
    """Whether PEFT has been applied to the model, or to a part of it."""
    parts: Any = getattr(model.root, "modules", list)() if isinstance(model, NativeModel) else ()
    return any("peft_config" in vars(part) for part in parts)


def restore(fit: FitContext, snapshot: Snapshot, history: list[dict[str, float]]) -> None:
    saved, program = _with_plain_names(decode(snapshot.state, snapshot.training)), fit.program
    loss_weights = {name: own for name, own in saved.get("loss_weights", {}).items() if name in program.entries}
    fit.strategy.set_weights(loss_weights)
    weights = _plain(snapshot.weights) | saved["trained"]
    loading.resume(fit.strategy, program, weights, saved.get("model_state", {}))
    if program.auto_accumulate is not None:
        program.auto_accumulate.size = saved.get("micro_batch_size")
    if hasattr(fit.strategy, "set_traced_shapes"):
        fit.strategy.set_traced_shapes(saved.get("traced_shapes", ()))
    with fit.given_settings.resuming(saved, fit.state.steps_per_epoch, has_own_hooks(fit)):
        fit.strategy.set_optimizer_state(saved["optimizer"])
        fit.hooks.load_state_dict(saved["hooks"])
    for name in _COUNTERS:
        setattr(fit.state, name, saved[name])
    fit.state.non_finite_streak, fit.state.history = 0, saved.get("history", history)
    if fit.options.resume is True:
        fit.state.run_id = saved.get("run_id", fit.state.run_id)
    has_new_validation = "fingerprints" in saved and not fit.validation.keys() <= saved["fingerprints"].keys()
    if has_new_validation and fit.triggers.is_finished():
        fit.state.evaluated_step = None
    # The scores of a validation set that is left out now are still in the log.
    fit.fingerprints = saved.get("fingerprints", {}) | fit.fingerprints
    if saved.get("unscored"):
        fit.state.evaluated_step = None
        fit.state.request_evaluation()
    fit.logger.pending = saved["unlogged"]
    fit.statistics.load_state_dict(saved["ledger"])


def has_own_hooks(fit: FitContext) -> bool:
    return any(map(is_users, fit.trainer.hooks))


def is_users(hook: Hook) -> bool:
    return not type(hook).__module__.startswith("polytrain.")


def _plain(named: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in named.items()}


def _with_plain_names(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 stored a compiled model's weights with the prefix that `torch.compile` gives them."""
    for own in saved["hooks"].values():
        if OLD_AVERAGE_KEY in own:
            own[OLD_AVERAGE_KEY] = _plain(own[OLD_AVERAGE_KEY])
    return saved | {"trained": _plain(saved["trained"]), "optimizer": _plain(saved["optimizer"])}


def _identity(fit: FitContext) -> dict[str, Any]:
    optimizers = (part.optimizer for part in fit.program.parts.values())
    names = (
        type_name(own.optimizer) if isinstance(own, NativeOptimizer) else stored_name(own) for own in optimizers
    )
    return plain(fit.identity | {"optimizer": ", ".join(names)})


def require_same_run(fit: FitContext, snapshot: Snapshot, location: str) -> None:
    saved, now = snapshot.state["identity"], _identity(fit)
    way_out = "Restore it, or start a new run from these weights with trainer.load (weights=RUN in a recipe)."
    for name in now:
        if saved.get(name) != now[name]:
            raise PolytrainError(
                f"Cannot resume {location}: its {name} was {saved.get(name)}, and is now {now[name]}. {way_out}"
            )
    for name, before in decode(snapshot.state.get("fingerprints", {}), {}).items():
        if fingerprints.differ(before, fit.fingerprints.get(name)):
            cause = (
                f"the {name} data is not what it was scored on. Restore it, or give the new data another name, as in "
                'val={"new": data}. For a new run, choose another folder.'
                if name
                else f"the training data is not what it was trained on. {way_out}"
            )
            raise PolytrainError(f"Cannot resume {location}: {cause}")
    entries, model_state = fit.program.entries, decode(snapshot.state.get("model_state", {}), snapshot.training)
    changed = loading.known_changes(fit.program, _plain(snapshot.weights), model_state)
    of_loss = decode(snapshot.state.get("loss_weights", {}), snapshot.training)
    reshaped = [name for name, own in of_loss.items() if name in entries and own.shape != entries[name].shape]
    if odd := [*changed, *reshaped]:
        raise PolytrainError(f"Cannot resume {location}: the model has changed, at {listing(odd)}. {way_out}")
