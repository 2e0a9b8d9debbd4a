"""Gathers what a run logs into one line a step, and hands it to the trackers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import SupportsFloat

from polytrain.errors import warn
from polytrain.loop.step_statistics import StepStatistics
from polytrain.metrics.figures import Curves, Matrix
from polytrain.scheduling.schedule import StepSchedule
from polytrain.state import RunState
from polytrain.storage.writing import Writer
from polytrain.trackers import plots, with_defaults
from polytrain.trackers.base import Tracker

Scores = Mapping[str, SupportsFloat | Matrix | Curves]


class Logger:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._trackers: list[Tracker] = []
        self.pending: dict[str, float] = {}
        self.writer = Writer()

    def open(self, trackers: Sequence[Tracker]) -> None:
        state = self._state
        self.writer = Writer() if state.folder is None else state.folder.writer
        if state.is_chief:
            self._trackers = [tracker.proxy() for tracker in with_defaults(trackers, state)]
            self.send("start", state)

    def add(self, values: Scores) -> dict[str, float]:
        """Add the numbers among `values` to the next line, and return them."""
        numbers = self._numbers(self._state.step, values)
        self.pending.update(numbers)
        return numbers

    def add_training(self, statistics: StepStatistics, schedule: StepSchedule) -> None:
        """Add the values of the steps since the last line, if there were any."""
        state, auto = self._state, self._state.trainer.program.auto_accumulate
        if means := statistics.take_means():
            counts = {
                "train/skipped_steps": state.skipped_steps,
                "train/loss_scale": statistics.report.loss_scale,
                "train/micro_batch_size": auto.size if auto else None,
            }
            known = {key: value for key, value in counts.items() if value is not None}
            self.add(means | known | schedule.logged_rates(state.step - 1))

    def write_line(self) -> None:
        values, self.pending = self.pending, {}
        self._write({"step": self._state.step, "epoch": self._state.epoch, **values})

    def write_late(self, step: int, epoch: int, values: Scores) -> dict[str, float]:
        """A line of its own for an earlier step. Returns the numbers among `values`."""
        numbers = self._numbers(step, values)
        self._write({"step": step, "epoch": epoch, **numbers})
        return numbers

    def _numbers(self, step: int, values: Scores) -> dict[str, float]:
        numbers = {}
        for key, value in values.items():
            if isinstance(value, Matrix):
                self.send("log_matrix", step, key, value)
            elif not isinstance(value, Curves):
                numbers[key] = value if isinstance(value, int) else float(value)
            elif self._state.folder is not None and plots.can_draw():
                self.send("log_image", step, key, plots.draw_precision(value))
        self._state.metrics.update(numbers)
        return numbers

    def _write(self, line: dict[str, float]) -> None:
        self._state.history.append(line)
        self.send("log_scalars", line)

    def send(self, method: str, *arguments: object) -> None:
        for tracker in self._trackers:
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                self._trackers = [other for other in self._trackers if other is not tracker]
                warn(f"The tracker {type(tracker).__name__} failed in {method} and is dropped: {error!r}")
                if method not in ("close", "after_close"):
                    with suppress(Exception):
                        tracker.close()
                        tracker.after_close()

    def close(self) -> None:
        self.send("close")
        self.send("after_close")
        self._trackers = []
        if self._state.folder is None:  # a folder has a summary still to write
            self.writer.close()
