"""Gathers what a run logs into one line a step, and hands it to the trackers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from polytrain.errors import warn
from polytrain.integrations.trackers.relay import Relay
from polytrain.integrations.trackers.services import ServiceTracker
from polytrain.metrics.figures import Curves, Matrix
from polytrain.runs.folder import RunFolder
from polytrain.state import RunState
from polytrain.storage.writing import Writer
from polytrain.trackers.base import Tracker
from polytrain.trackers.plots import draw_precision


class Logger:
    folder: RunFolder
    """The run's, wherever `state.out` is set."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._trackers: list[Tracker] = []
        self._relays: list[Relay] = []
        self.pending: dict[str, float] = {}
        self.writer = Writer()

    def open(self, trackers: Sequence[Tracker]) -> None:
        self.writer = Writer() if self._state.out is None else self.folder.writer
        self._trackers = [Relay(each) if isinstance(each, ServiceTracker) else each for each in trackers]
        self._relays = [tracker for tracker in self._trackers if isinstance(tracker, Relay)]
        self.send("start", self._state)

    def add(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Add the numbers among `values` to the next line, and return them."""
        numbers = self._numbers(self._state.step, values)
        self.pending.update(numbers)
        return numbers

    def write_line(self) -> None:
        values, self.pending = self.pending, {}
        self._write({"step": self._state.step, "epoch": self._state.epoch, **values})

    def write_late(self, step: int, epoch: int, values: Mapping[str, Any]) -> dict[str, float]:
        """A line of its own for an earlier step. Returns the numbers among `values`."""
        numbers = self._numbers(step, values)
        self._write({"step": step, "epoch": epoch, **numbers})
        return numbers

    def _numbers(self, step: int, values: Mapping[str, Any]) -> dict[str, float]:
        numbers = {}
        for key, value in values.items():
            if isinstance(value, Matrix):
                self.send("log_matrix", step, key, value)
            elif not isinstance(value, Curves):
                numbers[key] = value if isinstance(value, int) else float(value)
            elif self._state.out is not None:
                self.send("log_image", step, key, draw_precision(value))
        self._state.metrics.update(numbers)
        return numbers

    def _write(self, line: dict[str, float]) -> None:
        self._state.history.append(line)
        self.send("log_scalars", line)

    def send(self, method: str, *arguments: Any) -> None:
        for tracker in self._trackers:
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                self._trackers = [other for other in self._trackers if other is not tracker]
                warn(f"The tracker {type(tracker).__name__} failed in {method} and is dropped: {error!r}")
                if method != "close":
                    with suppress(Exception):
                        tracker.close()

    def close(self) -> None:
        self.send("close")
        relays, self._trackers, self._relays = self._relays, [], []
        for relay in relays:
            relay.wait()
        if self._state.out is None:  # a folder has a summary still to write
            self.writer.close()
