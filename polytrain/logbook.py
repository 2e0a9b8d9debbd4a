"""Gathers what a run logs into one line a step, and hands it to the trackers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from polytrain.errors import warn
from polytrain.metrics import Matrix
from polytrain.protocols import Tracker
from polytrain.state import RunState


class Logbook:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._trackers: list[Tracker] = []
        self.pending: dict[str, float] = {}

    def open(self, trackers: Sequence[Tracker]) -> None:
        self._trackers = list(trackers)
        self.send("start", self._state)

    def add(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Add the numbers among `values` to the next line, and return them."""
        numbers = {}
        for key, value in values.items():
            if isinstance(value, Matrix):
                self.send("log_matrix", self._state.step, key, value)
            else:
                numbers[key] = value if isinstance(value, int) else float(value)
        self.pending.update(numbers)
        self._state.metrics.update(numbers)
        return numbers

    def write_line(self) -> None:
        line = {"step": self._state.step, "epoch": self._state.epoch, **self.pending}
        self.pending = {}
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
        self._trackers = []
