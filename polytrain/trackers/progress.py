"""Shows a run's progress: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import html
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from polytrain.state import RunState, Status
from polytrain.trackers.base import Tracker
from polytrain.trackers.files import format_values
from polytrain.utils.notebooks import in_notebook

_QUIET_SECONDS = 5.0
_REDRAW_SECONDS = 0.5
_MOST_WAITING, _FEWEST_SECONDS_TO_ADVISE = 0.2, 5.0


def progress_display() -> Tracker:
    if in_notebook():
        return _NotebookBar()
    return _Bar() if sys.stderr is not None and sys.stderr.isatty() else _Lines()


class _Lines(Tracker):
    def start(self, state: RunState) -> None:
        self._state, self._first_step = state, state.step
        self._started = self._printed = time.monotonic()
        self._spent_before = _spent(state)
        if state.trainer.program.compile and state.step != state.last_step:
            self._say("The step is compiled when it first runs, which can take minutes.")

    def _say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        state, seconds = self._state, time.monotonic() - self._started
        if (
            state.status not in (Status.FINISHED, Status.STOPPED)
            or state.step == self._first_step
            or not seconds
        ):
            return
        spent = zip(_spent(state), self._spent_before, strict=True)
        data, scoring, saving = ((now - then) / seconds for now, then in spent)
        text = f"Time: {seconds:.1f} s, with {data:.0%} for data, {max(1 - data - scoring - saving, 0):.0%} for steps, "
        text += f"{scoring:.0%} for evaluation and {saving:.0%} for saving."
        if data > _MOST_WAITING and seconds > _FEWEST_SECONDS_TO_ADVISE:
            text += (
                " The loader is the limit. Give it more workers (data.workers in a recipe), or smaller files."
            )
        self._say(text)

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
        super().close()


class _NotebookBar(_Lines):
    """One output that a thread updates in place, with a printed line for each evaluation below it."""

    def start(self, state: RunState) -> None:
        from IPython.display import display

        super().start(state)
        self._loss, self._closed = "", threading.Event()
        self._output = display(self._draw(), raw=True, display_id=True)
        self._thread = threading.Thread(target=self._redraw, name="polytrain-progress", daemon=True)
        self._thread.start()

    def _redraw(self) -> None:
        while not self._closed.wait(_REDRAW_SECONDS):
            self._output.update(self._draw(), raw=True)

    def _draw(self) -> dict[str, str]:
        state = self._state
        has_ended = self._closed.is_set()
        text = "  ".join(
            filter(None, (self._position(), self._loss, state.status if has_ended else self._pace()))
        )
        # Without a value, the bar moves to and fro.
        last = state.last_step or (state.step if has_ended else None)
        share = "" if last is None else f' value="{state.step}" max="{last}"'
        return {
            "text/plain": text,
            "text/html": f'<progress{share}></progress> <span style="white-space: pre">{html.escape(text)}</span>',
        }

    def log_scalars(self, line: Mapping[str, float]) -> None:
        if "train/loss" in line:
            self._loss = f"loss {line['train/loss']:.4g}"
        if _is_late(line, self._state):
            print(_late_text(line))
        elif self._state.evaluated_step == self._state.step:
            print(f"{self._position()}  {_headline(line)}")

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._output.update(self._draw(), raw=True)
        super().close()

    def _say(self, text: str) -> None:
        print(text)


def _spent(state: RunState) -> tuple[float, float, float]:
    return state.data_seconds, state.eval_seconds, state.save_seconds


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
