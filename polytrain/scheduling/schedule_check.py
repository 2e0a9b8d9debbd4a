"""Refuses a schedule that counts steps, but was plainly written for epochs.

Nothing is guessed from names. The schedule is followed ahead, and checked by the rates that it would give.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from polytrain import schedules
from polytrain.errors import PolytrainError
from polytrain.hooks.base import Hook
from polytrain.native.optimizers import NativeOptimizer, SchedulePreview
from polytrain.optim.base import Optimizer
from polytrain.schedules import LRSchedule
from polytrain.state import Report, RunState

_STALLED = 1e-3
"""The share of its peak at which a rate no longer trains."""
_MOST_STEPS_AHEAD = 20_000
_FEWEST_STEPS = 20
# A larger number of epochs stands for "until it is stopped".
_USUAL_EPOCHS, _MOST_EPOCHS = 300, 1000


class RunLength(NamedTuple):
    steps: int
    steps_per_epoch: int | None

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / (self.steps_per_epoch or self.steps))


_LengthCheck = Callable[[RunLength], None]


class ScheduleCheck(Hook):
    """Checks before the first step or, where only that tells the run's length, after the first epoch."""

    every, waits = "1ep", False

    def __init__(self, optimizers: Iterable[Optimizer | NativeOptimizer | None], epochs: int | None) -> None:
        self._checks, self._epochs = [check for optimizer in optimizers for check in _checks(optimizer)], epochs

    def run(self, length: RunLength) -> None:
        checks, self._checks = self._checks, []
        for check in checks if length.steps_per_epoch != 1 and length.steps > 1 else ():
            check(length)

    def after_step(self, state: RunState, report: Report) -> None:
        if self._epochs is not None:
            self.run(RunLength(self._epochs * state.step // state.epoch, state.step // state.epoch))


def _checks(optimizer: Optimizer | NativeOptimizer | None) -> list[_LengthCheck]:
    if isinstance(optimizer, Optimizer):
        if not callable(lr := optimizer.lr) or schedules.counts_epochs(lr):
            return []
        way_out = 'Write its lengths in epochs, as in "10ep", or scale them by the steps of an epoch.'
        return [partial(_check_function, lr, way_out)]
    if optimizer is None or optimizer.every is not None or optimizer.watch is not None:
        return []
    if (scheduler := optimizer.controls.scheduler) and (preview := scheduler.preview()):
        return [partial(_check_scheduler, preview)]
    way_out = "Keras's schedules count steps, so multiply its lengths by the steps of an epoch."
    return [partial(_check_function, lr, way_out) for lr in optimizer.controls.schedules()]


def _check_scheduler(preview: SchedulePreview, length: RunLength) -> None:
    ahead, rates, fault = min(length.steps, max(_MOST_STEPS_AHEAD // preview.groups, 2000)), list[float](), None
    # torch warns of a scheduler that steps before its optimizer, and a copy may lack what its scheduler needs.
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        try:
            rates.extend(islice(preview.rates, ahead))
        except (ValueError, LookupError):
            fault = f"fail after step {len(rates)}" if abs(len(rates) - length.epochs) <= 2 else None
    if len(rates) == ahead:
        steps, values = np.arange(ahead), np.array(rates)
        soon = min(max(length.epochs + 1, min(length.steps // 20, _USUAL_EPOCHS)), ahead // 4)
        fault = _stalls(steps, values, ahead // 2) or _ends(steps, values, soon, length)
        fault = fault or _swings(preview, values, length)
    way_out = (
        'Pass polytrain.NativeOptimizer(optimizer, scheduler, every="1ep") as the optimizer, or every=1 if steps '
        "are meant."
    )
    _refuse(preview.name, fault, length, way_out)


def _check_function(schedule: LRSchedule, way_out: str, length: RunLength) -> None:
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


def _ends(steps: np.ndarray, rates: np.ndarray, by_step: int, length: RunLength) -> str | None:
    """A warm-up may end early, but a decay does not."""
    if length.steps < _FEWEST_STEPS or np.ptp(rates[steps >= by_step]) or rates[-1] >= 0.5 * rates.max():
        return None
    return (
        f"end its decay from {rates.max():.3g} to {rates[-1]:.3g} by step {steps[rates != rates[-1]][-1] + 1}"
    )


def _swings(preview: SchedulePreview, rates: np.ndarray, length: RunLength) -> str | None:
    """Whether the rate rises again after as many steps as the run has epochs, or sooner than any cycle in steps."""
    slopes, epochs, per_epoch = np.diff(rates), length.epochs, length.steps_per_epoch
    turns = np.flatnonzero((slopes > 0) & (np.cumsum(slopes < 0) > 0))
    if not len(turns) or per_epoch is None or length.steps < _FEWEST_STEPS or preview.cycles_in_steps:
        return None
    turn = int(turns[0])
    if turn > len(rates) // 4 or (abs(turn - epochs) > 1 and 0 in (turn % per_epoch, (turn + 1) % per_epoch)):
        return None
    latest = max(1.5 * epochs + 1, _USUAL_EPOCHS if preview.is_single_decay else 0)
    is_plain = turn <= latest and (turn < per_epoch or turn >= epochs - 1 or preview.is_single_decay)
    return f"reach its lowest rate at step {turn} and start to rise again" if is_plain else None


def _refuse(name: str, fault: str | None, length: RunLength, way_out: str) -> None:
    if fault is not None:
        epoch = f", of which an epoch has {length.steps_per_epoch}" if length.steps_per_epoch else ""
        raise PolytrainError(
            f"{name} seems to be written for epochs, but it advances at every step. It would {fault}, in a run of "
            f"{length.steps} steps{epoch}. {way_out}"
        )
