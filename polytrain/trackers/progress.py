"""Shows a run's progress: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from polytrain.protocols import Tracker
from polytrain.state import RunState
from polytrain.trackers.files import format_values

_QUIET_SECONDS = 5.0


def progress_display() -> Tracker:
    return _Bar() if sys.stderr.isatty() else _Lines()


class _Lines(Tracker):
    def start(self, state: RunState) -> None:
        self._state, self._first_step = state, state.step
        self._started = self._printed = time.monotonic()

    def log_scalars(self, line: Mapping[str, float]) -> None:
        state, now = self._state, time.monotonic()
        if _is_late(line, state):
            print(_late_text(line), file=sys.stderr, flush=True)
        elif state.evaluated_step == state.step or state.should_stop or now - self._printed >= _QUIET_SECONDS:
            self._printed = now
            print(f"{self._position()}  {_headline(line)}  {self._pace()}", file=sys.stderr, flush=True)

    def _position(self) -> str:
        state = self._state
        return f"step {state.step}{f'/{state.last_step}' if state.last_step else ''}  epoch {state.epoch}"

    def _pace(self) -> str:
        state = self._state
        rate = (state.step - self._first_step) / max(time.monotonic() - self._started, 1e-9)
        if not rate or state.last_step is None:
            return f"{rate:.1f} steps/s"
        return f"{rate:.1f} steps/s  {timedelta(seconds=round((state.last_step - state.step) / rate))} left"


class _Bar(_Lines):
    """Redrawn by rich's own thread, which reads the step, so that a step pays nothing for it."""

    def start(self, state: RunState) -> None:
        from rich.console import Console
        from rich.live import Live

        super().start(state)
        self._loss = ""
        console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._live = Live(console=console, get_renderable=self._draw, transient=True, redirect_stdout=False)
        self._live.start()
        # A second Ctrl-C ends the process with no chance to show the cursor again.
        console.show_cursor(True)

    def _draw(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        row = Table.grid(padding=(0, 2))
        bar = ProgressBar(self._state.last_step, self._state.step, width=20)
        row.add_row(bar, self._position(), self._loss, self._pace())
        return row

    def log_scalars(self, line: Mapping[str, float]) -> None:
        if "train/loss" in line:
            self._loss = f"loss {line['train/loss']:.4g}"
        if _is_late(line, self._state):
            self._live.console.print(_late_text(line))
        elif self._state.evaluated_step == self._state.step or self._state.should_stop:
            self._live.console.print(f"{self._position()}  {_headline(line)}")

    def close(self) -> None:
        self._live.stop()


def _is_late(line: Mapping[str, float], state: RunState) -> bool:
    return line["step"] != state.step


def _late_text(line: Mapping[str, float]) -> str:
    return f"scores of step {line['step']}  {_headline(line)}"


def _headline(line: Mapping[str, float]) -> str:
    """The training loss, the first values of each evaluation, and the LR. The rest is left to the files."""
    shown = {key: line[key] for key in ("train/loss",) if key in line}
    counts: Counter[str] = Counter()
    for key, value in line.items():
        split, _, name = key.partition("/")
        if name and "/" not in name and split not in ("train", "time", "lr"):
            counts[split] += 1
            if counts[split] <= (3 if split == "val" else 2):
                shown[key] = value
    return format_values(shown | {key: line[key] for key in ("lr", "train/skipped_steps") if line.get(key)})
