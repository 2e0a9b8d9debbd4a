"""Refuses a schedule that counts steps, but was plainly written for epochs.

Nothing is guessed from names. The schedule is followed ahead, and judged by the rates that it would give.
"""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from polytrain import schedules
from polytrain.errors import PolytrainError
from polytrain.hooks.base import Hook
from polytrain.native.optimizers import NativeOptimizer
from polytrain.optim.base import Optimizer
from polytrain.state import Report, RunState
from polytrain_keras import models as keras
from polytrain_keras.optimizers import innermost

_STALLED = 1e-3
"""The share of its peak at which a rate no longer trains."""
_MOST_STEPS_AHEAD = 20_000
_FEWEST_STEPS = 20
# A larger number of epochs stands for "until it is stopped".
_USUAL_EPOCHS, _MOST_EPOCHS = 300, 1000


class Length(NamedTuple):
    steps: int
    steps_per_epoch: int | None

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / (self.steps_per_epoch or self.steps))


Check = Callable[[Length], None]


class ScheduleCheck(Hook):
    """Checks before the first step or, where only that tells the run's length, after the first epoch."""

    every, waits = "1ep", False

    def __init__(self, optimizers: list[Any], epochs: int | None) -> None:
        self._checks, self._epochs = [check for each in optimizers for check in _checks(each)], epochs

    def run(self, length: Length) -> None:
        checks, self._checks = self._checks, []
        for check in checks if length.steps_per_epoch != 1 and length.steps > 1 else ():
            check(length)

    def after_step(self, state: RunState, report: Report) -> None:
        if self._epochs is not None:
            self.run(Length(self._epochs * state.step // state.epoch, state.step // state.epoch))


def _checks(optimizer: Any) -> list[Check]:
    if isinstance(optimizer, Optimizer):
        if not callable(lr := optimizer.lr) or schedules.counts_epochs(lr):
            return []
        way_out = 'Write its lengths in epochs, as in "10ep", or scale them by the steps of an epoch.'
        return [lambda length: _check_function(lr, length, way_out)]
    if not isinstance(optimizer, NativeOptimizer) or optimizer.every is not None or optimizer.watch is not None:
        return []
    if keras.is_a(optimizer.optimizer, "Optimizer"):
        way_out = "Keras's schedules count steps, so multiply its lengths by the steps of an epoch."
        rates = [inner._learning_rate for inner in innermost(optimizer.optimizer)]
        return [
            lambda length, lr=lr: _check_function(lr, length, way_out)  # type: ignore[misc]
            for lr in rates
            if keras.is_a(lr, "optimizers.schedules.LearningRateSchedule")
        ]
    # timm's are told both the step and the epoch.
    if optimizer.scheduler is None or hasattr(optimizer.scheduler, "step_update"):
        return []
    groups = [
        {key: value.item() if getattr(value, "ndim", None) == 0 else value for key, value in group.items()}
        for group in optimizer.optimizer.param_groups
    ]
    defaults = getattr(optimizer.optimizer, "defaults", {})
    stand_in = SimpleNamespace(param_groups=groups, defaults=defaults, step=lambda: None)
    try:
        scheduler = _detached(optimizer.scheduler, optimizer.optimizer, stand_in)
    except (TypeError, ValueError, RecursionError):  # what cannot be copied is not run ahead
        return []
    return [lambda length: _check_scheduler(scheduler, length)]


def _detached(value: Any, optimizer: Any, stand_in: Any) -> Any:
    """A copy of a scheduler, and of those inside it, that moves `stand_in`. A deep copy might take the model along."""
    if value is optimizer:
        return stand_in
    if type(value) in (list, tuple):
        return type(value)(_detached(item, optimizer, stand_in) for item in value)
    if type(value) is dict:
        return {key: _detached(item, optimizer, stand_in) for key, item in value.items()}
    if getattr(value, "optimizer", None) is optimizer:
        twin = copy.copy(value)
        twin.__dict__ = _detached(vars(value), optimizer, stand_in)
        return twin
    if isinstance(value, FunctionType):
        return _with_copied_variables(value)
    if callable(value) and not inspect.isroutine(value):  # LambdaLR takes objects that have a state
        return copy.copy(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _with_copied_variables(function: FunctionType) -> FunctionType:
    """A function may count its calls, or take its values from an iterator."""

    def copied(value: Any) -> Any:
        return copy.copy(value) if isinstance(value, (Iterator, list, dict, set)) else value

    code, names = function.__code__, function.__globals__
    names = names | {name: copied(names[name]) for name in code.co_names if name in names}
    cells = tuple(CellType(copied(cell.cell_contents)) for cell in function.__closure__ or ())
    twin = FunctionType(code, names, None, tuple(map(copied, function.__defaults__ or ())), cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _check_scheduler(scheduler: Any, length: Length) -> None:
    groups = scheduler.optimizer.param_groups
    ahead, rates, fault = min(length.steps, max(_MOST_STEPS_AHEAD // len(groups), 2000)), [], None
    # torch warns of a scheduler that steps before its optimizer.
    with (
        warnings.catch_warnings(action="ignore"),
        suppress(Exception),
    ):  # it may need more than the stand-in has
        try:
            rates.append(max(float(group["lr"]) for group in groups))
            while len(rates) < ahead:
                scheduler.step()
                rates.append(max(float(group["lr"]) for group in groups))
        except (ValueError, LookupError):
            fault = f"fail after step {len(rates)}" if abs(len(rates) - length.epochs) <= 2 else None
    if len(rates) == ahead:
        steps, values = np.arange(ahead), np.array(rates)
        soon = min(max(length.epochs + 1, min(length.steps // 20, _USUAL_EPOCHS)), ahead // 4)
        fault = _stalls(steps, values, ahead // 2) or _ends(steps, values, soon, length)
        fault = fault or _swings(scheduler, values, length)
    way_out = (
        'Pass polytrain.NativeOptimizer(optimizer, scheduler, every="1ep") as the optimizer, or every=1 if steps '
        "are meant."
    )
    _refuse(type(scheduler).__name__, fault, length, way_out)


def _check_function(schedule: Callable[[int], Any], length: Length, way_out: str) -> None:
    """These are known to count steps, so only a schedule that is spent within the count of epochs is refused."""
    if length.epochs > _MOST_EPOCHS or length.steps < _FEWEST_STEPS:
        return
    soon, stalled = (min(times * length.epochs + 1, length.steps // 4) for times in (1, 4))
    steps = np.unique([0, soon, stalled, *np.geomspace(1, length.steps - 1, 24).astype(int)])
    try:
        rates = np.array([float(schedule(int(step))) for step in steps])
    except Exception:  # training reports it at that step
        return
    fault = _stalls(steps, rates, stalled) or _ends(steps, rates, soon, length)
    _refuse(f"The schedule {getattr(schedule, '__name__', type(schedule).__name__)}", fault, length, way_out)


def _stalls(steps: np.ndarray, rates: np.ndarray, by_step: int) -> str | None:
    last_useful = np.flatnonzero(rates >= _STALLED * rates.max())[-1:]
    if not len(last_useful) or steps[last_useful[0]] >= by_step:
        return None
    return f"bring the rate from {rates.max():.3g} to {rates[last_useful[0] + 1]:.1e} by step {steps[last_useful[0] + 1]}"


def _ends(steps: np.ndarray, rates: np.ndarray, by_step: int, length: Length) -> str | None:
    """A warm-up may end early, but a decay does not."""
    if length.steps < _FEWEST_STEPS or np.ptp(rates[steps >= by_step]) or rates[-1] >= 0.5 * rates.max():
        return None
    return (
        f"end its decay from {rates.max():.3g} to {rates[-1]:.3g} by step {steps[rates != rates[-1]][-1] + 1}"
    )


def _swings(scheduler: Any, rates: np.ndarray, length: Length) -> str | None:
    """Whether the rate rises again after as many steps as the run has epochs, or sooner than any cycle in steps."""
    slopes, epochs, per_epoch = np.diff(rates), length.epochs, length.steps_per_epoch
    turns = np.flatnonzero((slopes > 0) & (np.cumsum(slopes < 0) > 0))
    # torch's CyclicLR is meant for steps.
    if not len(turns) or per_epoch is None or length.steps < _FEWEST_STEPS or hasattr(scheduler, "step_ratio"):
        return None
    turn = int(turns[0])
    if turn > len(rates) // 4 or (abs(turn - epochs) > 1 and 0 in (turn % per_epoch, (turn + 1) % per_epoch)):
        return None
    # A cosine without restarts is never meant to rise.
    latest = max(1.5 * epochs + 1, _USUAL_EPOCHS if hasattr(scheduler, "T_max") else 0)
    is_plain = turn <= latest and (turn < per_epoch or turn >= epochs - 1 or hasattr(scheduler, "T_max"))
    return f"reach its lowest rate at step {turn} and start to rise again" if is_plain else None


def _refuse(name: str, fault: str | None, length: Length, way_out: str) -> None:
    if fault is not None:
        epoch = f", of which an epoch has {length.steps_per_epoch}" if length.steps_per_epoch else ""
        raise PolytrainError(
            f"{name} seems to be written for epochs, but it advances at every step. It would {fault}, in a run of "
            f"{length.steps} steps{epoch}. {way_out}"
        )
