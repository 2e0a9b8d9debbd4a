"""Trackers that write the log as text."""

import json
import math
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from polytrain.errors import PolytrainError, printable
from polytrain.runs.folder import METRICS
from polytrain.state import History, RunState
from polytrain.storage.paths import starts_with
from polytrain.storage.values import plain
from polytrain.trackers.base import Tracker
from polytrain.utils.csv_rows import csv_text


class FileTracker(Tracker):
    """A tracker that writes to `path`, or else under its usual name in the run's folder."""

    default_name: str
    first_bytes: bytes | None = None
    """How a file of this tracker's starts, if the tracker replaces its file."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = None if path is None else Path(path)

    def start(self, state: RunState) -> None:
        if self.path is not None:
            self._target = self._inside(self.path.resolve())
        elif state.folder is not None:
            self._target = state.folder.register(self._inside(Path(self.default_name)).as_posix())
        else:
            raise PolytrainError(f"{type(self).__name__} needs a path, or a Trainer with `out`.")
        self._writer = state.logger.writer

    def _inside(self, path: Path) -> Path:
        """The file to write, for a tracker whose path is a folder."""
        return path

    def _replace(self, text: str) -> None:
        self._writer.write(self._target, text.encode(errors="backslashreplace"))

    def _append(self, text: str) -> None:
        self._writer.append(self._target, text.encode(errors="backslashreplace"))


def require_log_or_nothing(path: Path, first_bytes: bytes, tracker: object) -> None:
    if path.exists() and not starts_with(path, first_bytes + rb"|\Z"):
        raise PolytrainError(
            f"{type(tracker).__name__} would replace {path}, which is no log of its own. Give it another path."
        )


class JSONL(FileTracker):
    """Writes each line of the log as one flat JSON object. NaN and infinity are written as `null`.

    Args:
        path: The file. By default it is `metrics.jsonl` in the run's folder. An existing file that is not such
            a log is refused.
    """

    default_name, first_bytes = METRICS, rb'\{"step": \d+, "epoch": '

    def start(self, state: RunState) -> None:
        super().start(state)
        self._replace("".join(map(_json_line, state.history)))

    def log_scalars(self, line: Mapping[str, float]) -> None:
        self._append(_json_line(line))


def _json_line(line: Mapping[str, float]) -> str:
    return json.dumps(plain(line), ensure_ascii=False) + "\n"


def read_history(path: Path, last_step: int) -> History:
    """The lines up to `last_step`. One that a kill or a full disk cut short is dropped."""
    history = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            if line["step"] <= last_step:
                history.append({key: math.nan if value is None else value for key, value in line.items()})
    return history


class CSV(FileTracker):
    """Writes the log as a table, with a row for each line and a column for each key that has been logged.

    Args:
        path: The file. By default it is `metrics.csv` in the run's folder. An existing file that is not such a
            log is refused.
    """

    default_name, first_bytes = "metrics.csv", rb"step,epoch\b"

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
        self._replace(csv_text([self._columns]) + self._text(self._history))

    def _text(self, lines: Iterable[Mapping[str, float]]) -> str:
        return csv_text(map(line.get, self._columns) for line in lines)


class TextLog(FileTracker):
    """What happened and when, for people. It keeps the lines of steps that a resume made again."""

    default_name = "train.log"

    def start(self, state: RunState) -> None:
        super().start(state)
        self._state = state
        self._note(f"{'resumed' if state.step else 'started'} at step {state.step} on {state.strategy.backend}")

    def log_scalars(self, line: Mapping[str, float]) -> None:
        self._note(format_values(line))

    def log_checkpoint(self, step: int, location: str) -> None:
        self._note(f"saved {location}")

    def close(self) -> None:
        self._note(f"ended at step {self._state.step}")

    def _note(self, text: str) -> None:
        self._append(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {printable(text)}\n")


def format_values(values: Mapping[str, float]) -> str:
    return "  ".join(
        f"{printable(key)} {value if isinstance(value, int) else f'{value:.4g}'}"
        for key, value in values.items()
    )
