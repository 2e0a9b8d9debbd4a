"""The MLPerf training log."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from polytrain.errors import PolytrainError, require_choice, require_package
from polytrain.hooks.base import Hook
from polytrain.state import Report, RunState
from polytrain.trackers.files import require_log_or_nothing


class MLPerf(Hook):
    """Writes MLPerf's training log. It needs the extra `mlperf`.

    It is a hook and not a tracker, because it needs the moments at which epochs and evaluations start.

    Args:
        benchmark: The benchmark's name in MLPerf, such as `"retinanet"`.
        metric: The key of the metric that is logged as the accuracy, such as `"val/map"`.
        target: The value of `metric` from which the run is logged as a success. Reaching it does not stop the
            run: `hooks.StopAtTarget` does that.
        facts: Further events to log at the start, such as `train_samples`, by their keys.
        division: `"open"` or `"closed"`.
        organisation: The submitting organisation.
        platform: The name of the system that the run is on.
        path: The file. By default it is `mlperf/from-step-STEP.log` in the run's folder. A resumed run starts a
            new log, as most keys may stand only once in one.
    """

    every, waits = "1ep", False

    def __init__(
        self,
        benchmark: str,
        metric: str,
        target: float,
        facts: Mapping[str, object],
        *,
        division: str = "open",
        organisation: str = "unknown",
        platform: str = "unknown",
        path: str | Path | None = None,
    ) -> None:
        require_package("mlperf_logging", "The MLPerf log", "mlperf")
        require_choice("MLPerf division", division, ("open", "closed"))
        submission = {"benchmark": benchmark, "division": division, "org": organisation, "platform": platform}
        self.facts = {f"submission_{key}": value for key, value in submission.items()} | dict(facts)
        self.metric, self.target, self.path = metric, target, path
        self._made_at = round(1000 * time.time())
        self._log: Any = None

    def on_start(self, state: RunState) -> None:
        from mlperf_logging.mllog.mllog import MLLogger

        # A logger of its own, as the package's shared one keeps every file that it was ever given.
        logger = logging.Logger("mlperf")
        if state.is_chief:
            if self.path is not None:
                require_log_or_nothing(path := Path(self.path).resolve(), b":::MLLOG ", self)
            elif state.folder is not None:
                path = state.folder.register(f"mlperf/from-step-{state.step:08d}.log")
            else:
                raise PolytrainError(
                    "The MLPerf log has nowhere to go. Give it a path, or the Trainer an `out`."
                )
            (writer := state.logger.writer).write(path, b"")
            stream = SimpleNamespace(write=lambda text: writer.append(path, text.encode()))
            logger.addHandler(logging.StreamHandler(stream))
        self._log, self._status = MLLogger(logger), "aborted"
        self._epochs: dict[int, int] = {}
        self._log.event("cache_clear", False, time_ms=self._made_at)
        self._log.start("init_start", time_ms=self._made_at)
        for key, value in self.facts.items():
            self._log.event(key, value)
        self._log.end("init_stop")
        self._log.start("run_start")
        self._start_epoch(state)

    def _start_epoch(self, state: RunState) -> None:
        self._open_epoch: int | None = state.epoch + 1
        self._log.start("epoch_start", metadata={"epoch_num": self._open_epoch})

    def _end_epoch(self) -> None:
        if self._open_epoch is not None:
            self._log.end("epoch_stop", metadata={"epoch_num": self._open_epoch})
        self._open_epoch = None

    def after_step(self, state: RunState, report: Report) -> None:
        self._end_epoch()
        if state.step != state.last_step:
            self._start_epoch(state)

    def before_eval(self, state: RunState) -> None:
        self._epochs[state.step] = state.epoch + bool(state.position)
        self._log.start("eval_start", metadata={"epoch_num": self._epochs[state.step]})

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        require_choice("metric", self.metric, metrics)
        metadata = {"epoch_num": self._epochs.pop(step)}
        self._log.event("eval_accuracy", metrics[self.metric], metadata=metadata)
        self._log.end("eval_stop", metadata=metadata)
        if metrics[self.metric] >= self.target:
            self._status = "success"

    def close(self) -> None:
        if self._log is not None:
            self._end_epoch()
            self._log.end("run_stop", metadata={"status": self._status})
        self._log = None
