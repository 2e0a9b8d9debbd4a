"""Lets a resume honour a native optimizer's new LR, other settings or schedule.

A checkpoint holds the settings as they stood, which a scheduler, a hook or the optimizer itself may have moved. So it
also holds them as the user gave them, and a setting that is now given otherwise wins over the saved one.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from polytrain.checkpoint.snapshot import encode
from polytrain.errors import PolytrainError
from polytrain.native.optimizers import NativeOptimizer
from polytrain.step.program import Program
from polytrain.utils import durations
from polytrain_keras import models as keras
from polytrain_keras.optimizers import innermost

Settings = list[dict[str, Any]]
"""The plain values of each group of parameters."""

# What a scheduler that follows a metric has seen so far. All else in its state is a setting.
_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch", "_last_lr")


class GivenSettings:
    def __init__(self, program: Program) -> None:
        parts = program.parts.items()
        self._natives = {
            name: own.optimizer for name, own in parts if isinstance(own.optimizer, NativeOptimizer)
        }
        self.given: dict[str, Settings] = {name: [] for name in self._natives}
        self._left: dict[str, Settings] = {name: [] for name in self._natives}

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Whatever has changed since the last `fit` ended is the user's doing."""
        for name, native in self._natives.items():
            given, now = self.given[name], _read(native.optimizer)
            for group, changed in zip(given, _changes(self._left[name], now), strict=False):
                group.update(changed)
            given += now[len(given) :]
        try:
            yield
        finally:
            self._left = {name: _read(native.optimizer) for name, native in self._natives.items()}

    @contextmanager
    def resuming(
        self, saved: dict[str, Any], steps_per_epoch: int | None, has_own_hooks: bool
    ) -> Iterator[None]:
        """Surrounds the loading of `saved`. A scheduler's state that no longer fits is taken out of it first."""
        wanted, scheduled = {}, 0
        for name, native in self._natives.items():
            fresh, is_rescheduled = _read(native.optimizer), False
            if native.scheduler is not None:
                scheduled += 1
                key = "Scheduling" if scheduled == 1 else f"Scheduling-{scheduled}"
                is_rescheduled = _reschedule(native, saved, key, steps_per_epoch)
            wanted[name] = fresh, _read(native.optimizer), is_rescheduled
        yield
        for name, (fresh, replayed, is_rescheduled) in wanted.items():
            native, loaded = self._natives[name], _read(self._natives[name].optimizer)
            if name in saved.get("given", {}):
                changes = _changes(saved["given"][name], self.given[name])
            else:
                # Version 0.1.0 kept no given settings. Where nothing else moves them, a difference is the user's.
                is_plain = type(native.optimizer).__module__.startswith(("torch.", "keras."))
                is_clear = is_plain and not has_own_hooks and native.watch is None
                changes = _changes(loaded if is_clear else replayed, replayed)
            for number, group in enumerate(replayed):
                keys = set(changes[number]) if number < len(changes) else set()
                if is_rescheduled or ("initial_lr" in loaded[number]) > ("initial_lr" in group):
                    keys |= {"lr", *_changes(fresh, replayed)[number]}
                _write(native.optimizer, number, {key: group[key] for key in keys & group.keys()})


def _reschedule(native: NativeOptimizer, saved: dict[str, Any], key: str, steps_per_epoch: int | None) -> bool:
    """Bring the scheduler to the saved step by itself, and tell whether that is another schedule than the saved one."""
    scheduler, then = native.scheduler, saved["hooks"].get(key, {})
    if native.watch is not None:
        seen = {name: then[name] for name in _PROGRESS if name in then} if "best" in then else {}
        saved["hooks"][key] = scheduler.state_dict() | seen
        return False
    amount, unit = durations.parse(native.interval, "every")
    if unit and amount.is_integer():
        calls = saved["epoch"] // int(amount)
    else:
        calls = saved["step"] // durations.to_steps(native.interval, steps_per_epoch, "every")
    if "best" not in then:
        calls = then.get("last_epoch", calls)
    if getattr(scheduler, "last_epoch", 0) > calls:  # it cannot go back, and the saved state can
        return False
    _replay(scheduler, calls, saved["step"], saved["epoch"])
    if _comparable(scheduler.state_dict()) == _comparable(then):
        return False
    saved["hooks"].pop(key, None)
    return True


def _replay(scheduler: Any, calls: int, step: int, epoch: int) -> None:
    if hasattr(scheduler, "step_update"):  # timm's are functions of the time
        scheduler.step_update(step)
        scheduler.step(epoch)
        return
    # A chain has no count of its own.
    counter = scheduler if hasattr(scheduler, "last_epoch") else getattr(scheduler, "_schedulers", [None])[0]
    # torch warns of a scheduler that steps before its optimizer.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            for _ in range(calls - getattr(counter, "last_epoch", 0)):
                scheduler.step()
        except ValueError as error:
            raise PolytrainError(
                f"The scheduler does not reach step {step}, where the run goes on: {error}. Give it a longer schedule."
            ) from None


def _comparable(state: Mapping[str, Any]) -> Any:
    """The last LR may have been a hook's. Of a schedule that is a function, it is all that the state shows."""

    def without_last_lr(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_last_lr(item) for key, item in value.items() if key != "_last_lr"}
        return [without_last_lr(item) for item in value] if isinstance(value, list) else value

    return encode(dict(state) if "lr_lambdas" in repr(state) else without_last_lr(dict(state)), "scheduler", {})


def _changes(before: Settings, after: Settings) -> Settings:
    return [
        {key: value for key, value in new.items() if key not in old or old[key] != value}
        for old, new in zip(before, after, strict=False)
    ]


def _read(optimizer: Any) -> Settings:
    if keras.is_a(optimizer, "Optimizer"):
        rates = [own._learning_rate for own in innermost(optimizer)]
        return [{"lr": float(lr.numpy())} if keras.is_a(lr, "Variable") else {} for lr in rates]
    return [
        {key: plain for key, value in group.items() if (plain := _plain(value)) is not None}
        for group in optimizer.param_groups
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)) and value and all(isinstance(item, (int, float)) for item in value):
        return copy.copy(value)
    if getattr(value, "ndim", None) == 0:
        return value.item()
    return value if isinstance(value, (int, float, str)) else None


def _write(optimizer: Any, number: int, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if keras.is_a(optimizer, "Optimizer"):
            innermost(optimizer)[number].learning_rate = value
        elif hasattr(held := optimizer.param_groups[number].get(key), "fill_"):
            held.fill_(value)
        else:
            optimizer.param_groups[number][key] = value
