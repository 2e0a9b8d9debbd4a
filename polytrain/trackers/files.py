"""Trackers that write the log as text."""

import csv
import io
import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from polytrain.errors import PolytrainError
from polytrain.protocols import Tracker
from polytrain.runs.folder import METRICS
from polytrain.runs.places import replace_text
from polytrain.runs.record import plain
from polytrain.state import RunState


class FileTracker(Tracker):
    """Writes to `path`, or else under its usual name in the run's folder."""

    default_name: str

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = None if path is None else Path(path)

    def start(self, state: RunState) -> None:
        if self.path is None and state.out is None:
            raise PolytrainError(f"{type(self).__name__} needs a path, or a Trainer with `out`.")
        self._target = self.path or Path(state.out or "") / self.default_name
        self._target.parent.mkdir(parents=True, exist_ok=True)

    def _append(self, text: str) -> None:
        with self._target.open("a", encoding="utf-8", newline="") as stream:
            stream.write(text)


class JSONL(FileTracker):
    """One flat object a line. NaN and infinity are written as null."""

    default_name = METRICS

    def start(self, state: RunState) -> None:
        super().start(state)
        replace_text(self._target, "".join(map(_json_line, state.history)))

    def log_scalars(self, line: Mapping[str, float]) -> None:
        self._append(_json_line(line))


def _json_line(line: Mapping[str, float]) -> str:
    return json.dumps(plain(line), ensure_ascii=False) + "\n"


def read_history(path: Path, last_step: int) -> list[dict[str, float]]:
    """The lines up to `last_step`. One that a kill or a full disk cut short is dropped."""
    history = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            if line["step"] <= last_step:
                history.append({key: math.nan if value is None else value for key, value in line.items()})
    return history


class CSV(FileTracker):
    """One row a line, and one column for each key that has been logged."""

    default_name = "metrics.csv"

    def start(self, state: RunState) -> None:
        super().start(state)
        self._history = state.history
        self._rewrite()

    def log_scalars(self, line: Mapping[str, float]) -> None:
        if line.keys() <= self._columns.keys():
            self._append(self._text([line]))
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        self._columns = dict.fromkeys(["step", "epoch", *(key for line in self._history for key in line)])
        header = {key: as_cell(key) for key in self._columns}
        replace_text(self._target, self._text([header, *self._history]))

    def _text(self, rows: list[Mapping[str, object]]) -> str:
        buffer = io.StringIO()
        csv.DictWriter(buffer, list(self._columns)).writerows(rows)
        return buffer.getvalue()


def as_cell(text: str) -> str:
    """Keeps a spreadsheet from running text that starts like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


class TextLog(FileTracker):
    """What happened and when, for people. It keeps the lines of steps that a resume made again."""

    default_name = "train.log"

    def start(self, state: RunState) -> None:
        super().start(state)
        self._state = state
        self._note(
            f"{'resumed at' if state.step else 'started at'} step {state.step} on {state.trainer.strategy.backend}"
        )

    def log_scalars(self, line: Mapping[str, float]) -> None:
        self._note(format_values(line))

    def log_checkpoint(self, step: int, location: str) -> None:
        self._note(f"saved {location}")

    def close(self) -> None:
        self._note(f"ended at step {self._state.step}")

    def _note(self, text: str) -> None:
        self._append(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n")


def format_values(values: Mapping[str, float]) -> str:
    return "  ".join(
        f"{key} {value if isinstance(value, int) else f'{value:.4g}'}" for key, value in values.items()
    )
