"""Hooks that end a run: early, at a target, in time, or because it has diverged or hangs."""

import math
import time
from collections.abc import Mapping
from typing import Any

from polytrain.errors import PolytrainError, TrainingDiverged, require_count, require_number
from polytrain.hooks.base import Hook
from polytrain.hooks.watch import Watch
from polytrain.state import Report, RunState
from polytrain.utils import durations


class NaNGuard(Hook):
    """Fails the run when the loss or the gradient is not finite for several steps in a row.

    Every run has this hook. Pass your own to change its patience.

    Args:
        patience: The number of such steps in a row that fails the run. With None, it never fails.
    """

    def __init__(self, patience: int | None = 10) -> None:
        self.patience = None if patience is None else require_count("NaNGuard's patience", patience)

    def before_eval(self, state: RunState) -> None:
        self.after_sync(state)

    def after_sync(self, state: RunState) -> None:
        if self.patience is not None and state.non_finite_streak >= self.patience:
            raise TrainingDiverged(
                f"The loss or its gradient was not finite for {state.non_finite_streak} steps in a row, by step "
                f"{state.step}. Lower the LR, set clip_norm, or look for NaN or inf in the data."
            )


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

    def _seconds(self, strategy: object) -> float:
        # The engine's own timeout names no process.
        return self.timeout or 0.9 * getattr(strategy, "timeout", 1800)


class EarlyStopping(Hook):
    """Stops the run when a metric no longer improves.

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
        self._watch = Watch(metric, mode)
        self.patience = require_count("EarlyStopping's patience", patience)
        self.min_delta = require_number("EarlyStopping's min_delta", min_delta)
        self._best, self._stale = math.nan, 0
        self._counted_as = self._watch.mode

    def on_start(self, state: RunState) -> None:
        self._watch.require_evaluations(state)
        self._watch.start(state)
        if self._counted_as != self._watch.mode and not math.isnan(self._best):
            self._best, self._stale = math.nan, 0
            for value in self._watch.logged(state).values():
                self._count(value)
        self._counted_as = self._watch.mode
        self._stop_if_stale(state)

    def _stop_if_stale(self, state: RunState) -> None:
        if self._stale >= self.patience:
            state.request_stop(f"{self._watch.metric} has not improved in {self._stale} evaluations")

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        if state.is_closing_evaluation and step == state.step:
            return
        self._count(self._watch.value(metrics))
        self._stop_if_stale(state)

    def _count(self, value: float) -> None:
        if self._watch.merit(value) > self._watch.merit(self._best) + self.min_delta:
            self._best, self._stale = value, 0
        else:
            self._stale += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "metric": self._watch.metric,
            "best": self._best,
            "stale": self._stale,
            "mode": self._counted_as,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["metric"] == self._watch.metric:
            self._best, self._stale = saved["best"], saved["stale"]
            self._counted_as = saved.get("mode", self._watch.fallback)


class StopAtTarget(Hook):
    """Stops the run at the first evaluation in which a metric reaches a target.

    Args:
        metric: The key of the metric to watch, such as `"val/accuracy"`.
        target: The value that the metric must equal or beat.
        mode: `"min"` or `"max"`, for whether lower or higher values are better. By default the metric's
            `higher_is_better` or its name tells.
    """

    def __init__(self, metric: str, target: float, *, mode: str | None = None) -> None:
        self._watch, self.target = Watch(metric, mode), target

    def on_start(self, state: RunState) -> None:
        self._watch.require_evaluations(state)
        self._watch.start(state)
        if state.evaluated_step == state.step:
            self.after_score(state, state.step, state.metrics)

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        if self._watch.merit(self._watch.value(metrics)) >= self._watch.merit(self.target):
            state.request_stop(f"{self._watch.metric} reached {self.target:g}")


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
