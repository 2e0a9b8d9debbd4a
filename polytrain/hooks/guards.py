"""Hooks that end a run: early, at a target, in time, or because it has diverged."""

import math
import time
from collections.abc import Mapping
from typing import Any

from polytrain import durations
from polytrain.errors import PolytrainError, TrainingDiverged, require_count, require_number
from polytrain.hooks.watch import Watch
from polytrain.protocols import Hook
from polytrain.state import Report, RunState


class NaNGuard(Hook):
    """Fails the run after `patience` steps in a row whose loss or gradient is not finite. Always on.

    Pass one to change the patience; None never fails.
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


class EarlyStopping(Hook):
    """Stops after `patience` evaluations in a row that do not beat the best by more than `min_delta`."""

    def __init__(
        self, metric: str = "val/loss", *, patience: int = 3, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        self._watch = Watch(metric, mode)
        self.patience = require_count("EarlyStopping's patience", patience)
        self.min_delta = require_number("EarlyStopping's min_delta", min_delta)
        self._best, self._stale = math.nan, 0

    def on_start(self, state: RunState) -> None:
        self._watch.require_evaluations(state)
        if self._stale >= self.patience:
            state.request_stop(f"{self._watch.metric} has not improved in {self._stale} evaluations")

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        if state.is_closing_evaluation and step == state.step:
            return
        value = self._watch.value(metrics)
        if self._watch.merit(value) > self._watch.merit(self._best) + self.min_delta:
            self._best, self._stale = value, 0
        else:
            self._stale += 1
        self.on_start(state)

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._watch.metric, "best": self._best, "stale": self._stale}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["metric"] == self._watch.metric:
            self._best, self._stale = saved["best"], saved["stale"]


class StopAtTarget(Hook):
    """Stops at the first evaluation in which `metric` reaches `target`."""

    def __init__(self, metric: str, target: float, *, mode: str | None = None) -> None:
        self._watch, self.target = Watch(metric, mode), target

    def on_start(self, state: RunState) -> None:
        self._watch.require_evaluations(state)
        if state.evaluated_step == state.step:
            self.after_score(state, state.step, state.metrics)

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        if self._watch.merit(self._watch.value(metrics)) >= self._watch.merit(self.target):
            state.request_stop(f"{self._watch.metric} reached {self.target:g}")


class TimeLimit(Hook):
    """Stops once this call of `fit` has run for `limit`: seconds, or a time such as "90min" or "2h"."""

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
