"""Hooks that end a run: early, at a target, in time, or because it has diverged or hangs."""

import math
import time
from collections.abc import Mapping

from polytrain.errors import PolytrainError, require_count, require_number
from polytrain.hooks.base import Hook, HookState
from polytrain.hooks.watch import Watch
from polytrain.state import Report, RunState
from polytrain.utils import durations


class NaNGuard(Hook):
    """Fails the run when its loss or gradient keeps being NaN or infinite, and names the samples.

    That is so after ten such steps in a row, after ten skipped steps within a hundred, or when a run ends that has
    skipped a third of its steps. The overflows by which fp16 finds its loss scale do not count.

    Every run has this hook. Pass your own to change its patience.

    Args:
        patience: The number of such steps in a row that fails the run. Above ten, it is also the number of skipped
            steps that fails the run within ten times as many. With None, the run never fails.
    """

    def __init__(self, patience: int | None = 10) -> None:
        self.patience = None if patience is None else require_count("NaNGuard's patience", patience)


class HangGuard(Hook):
    """Ends all processes of a job that hangs, and names the one that holds it up, with its stack.

    Every run with several processes has this guard. Pass your own to change its time. Opening the data, reading
    weights, the first step of each kind, which may compile, and waiting for a save do not count.

    Args:
        timeout: How long the job may make no progress, such as "5min". It must be more than any step, batch or hook
            takes. By default it is nine tenths of the strategy's own `timeout`, which makes 27 minutes.

    Examples:
        >>> guard = HangGuard("5min")
    """

    def __init__(self, timeout: str | None = None) -> None:
        self.timeout = None if timeout is None else durations.to_seconds(timeout, "HangGuard's timeout")
        if timeout is not None and not self.timeout:
            raise PolytrainError(f'HangGuard\'s timeout is {timeout!r}. Give a time, such as "90s" or "5min".')


class EarlyStopping(Hook):
    """Stops the run when a metric no longer improves.

    A run that saves checkpoints keeps the best one by this metric, which `trainer.load(out, best=True)` loads.

    Args:
        metric: The key of the metric to watch.
        patience: The number of evaluations in a row without an improvement that stops the run.
        min_delta: An improvement must beat the best value so far by more than this.
        mode: `"min"` or `"max"`, for whether lower or higher values are better. By default the metric's
            `higher_is_better` or its name tells.
    """

    def __init__(
        self, metric: str = "val/loss", *, patience: int = 3, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        self.watch = Watch(metric, mode)
        self.patience = require_count("EarlyStopping's patience", patience)
        self.min_delta = require_number("EarlyStopping's min_delta", min_delta)
        self._best, self._stale = math.nan, 0
        self._counted_as = self.watch.mode

    def on_start(self, state: RunState) -> None:
        self.watch.require_evaluations(state)
        self.watch.start(state)
        if not math.isnan(self._best) and self._counted_as != self.watch.mode:
            self._best, self._stale = math.nan, 0
            for value in self.watch.logged(state).values():
                self._count(value)
        self._counted_as = self.watch.mode
        self._stop_if_stale(state)

    def _stop_if_stale(self, state: RunState) -> None:
        if self._stale >= self.patience:
            state.request_stop(f"{self.watch.metric} has not improved in {self._stale} evaluations")

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        if state.is_closing_evaluation and step == state.step:
            return
        self._count(self.watch.value(metrics))
        self._stop_if_stale(state)

    def _count(self, value: float) -> None:
        if self.watch.merit(value) > self.watch.merit(self._best) + self.min_delta:
            self._best, self._stale = value, 0
        else:
            self._stale += 1

    def state_dict(self) -> HookState:
        return {"metric": self.watch.metric, "best": self._best, "stale": self._stale, "mode": self._counted_as}

    def load_state_dict(self, saved: HookState) -> None:
        if saved["metric"] == self.watch.metric:
            self._best, self._stale, self._counted_as = saved["best"], saved["stale"], saved["mode"]


class StopAtTarget(Hook):
    """Stops the run at the first evaluation in which a metric reaches a target.

    Args:
        metric: The key of the metric to watch, such as `"val/accuracy"`.
        target: The value that the metric must equal or beat.
        mode: `"min"` or `"max"`, for whether lower or higher values are better. By default the metric's
            `higher_is_better` or its name tells.
    """

    def __init__(self, metric: str, target: float, *, mode: str | None = None) -> None:
        self.watch, self.target = Watch(metric, mode), target

    def on_start(self, state: RunState) -> None:
        self.watch.require_evaluations(state)
        self.watch.start(state)
        if state.evaluated_step == state.step:
            self.after_score(state, state.step, state.metrics)

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        if self.watch.merit(self.watch.value(metrics)) >= self.watch.merit(self.target):
            state.request_stop(f"{self.watch.metric} reached {self.target:g}")


class TimeLimit(Hook):
    """Stops the run once a call of `fit` has lasted a given time. A resumed run gets that time anew.

    Args:
        limit: A number of seconds, or a time such as `"90min"` or `"2h"`.
    """

    waits = False

    def __init__(self, limit: float | str) -> None:
        name = "TimeLimit's limit"
        seconds = durations.to_seconds(limit, name) if isinstance(limit, str) else require_number(name, limit)
        if seconds is None:
            raise PolytrainError(
                f'{name} is {limit!r}, which is not a time. Write it as "30s", "90min" or "2h".'
            )
        self.seconds = seconds

    def on_start(self, state: RunState) -> None:
        self._deadline = time.monotonic() + self.seconds

    def after_step(self, state: RunState, report: Report) -> None:
        if time.monotonic() >= self._deadline:
            state.request_stop(f"the time limit of {self.seconds:g} s was reached")
            state.requests.pause = True
