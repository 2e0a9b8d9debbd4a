"""Shows a run's progress: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta

from polytrain.state import RunState, Status
from polytrain.trackers.base import Tracker
from polytrain.trackers.files import format_values
from polytrain.utils.streams import in_notebook

_QUIET_SECONDS, _REDRAW_SECONDS = 5.0, 0.25
_MOST_WAITING, _FEWEST_SECONDS_TO_ADVISE = 0.2, 5.0


def progress_display() -> Tracker:
    return _Bar() if in_notebook() or (sys.stderr is not None and sys.stderr.isatty()) else _Lines()


class _Lines(Tracker):
    def start(self, state: RunState) -> None:
        self._state, self._spent_before = state, _spent(state)
        self._started = self._printed = time.monotonic()
        if state.trainer.program.compile and state.step != state.last_step:
            self._say("The step is compiled when it first runs, which can take minutes.")

    def _say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._printed >= _QUIET_SECONDS

    def log_scalars(self, line: Mapping[str, float]) -> None:
        state = self._state
        if line["step"] != state.step:
            self._say(f"scores of step {line['step']}  {_headline(line)}")
        elif state.evaluated_step == state.step or state.should_stop or self._is_overdue():
            self._printed = time.monotonic()
            self._say(self._status(_headline(line)))

    def _status(self, values: str) -> str:
        state = self._state
        rate = (state.step - state.first_step) / max(time.monotonic() - self._started, 1e-9)
        position = f"step {state.step}{f'/{state.last_step}' if state.last_step else ''}  epoch {state.epoch}"
        parts = [position, values, f"{rate:.1f} steps/s"]
        if state.status is not Status.RUNNING:
            parts.append(state.status)
        elif rate and state.last_step is not None:
            parts.append(f"{timedelta(seconds=round((state.last_step - state.step) / rate))} left")
        return "  ".join(filter(None, parts))

    def close(self) -> None:
        state, seconds = self._state, time.monotonic() - self._started
        if (
            state.status not in (Status.FINISHED, Status.STOPPED)
            or state.step == state.first_step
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


class _Bar(_Lines):
    """Redrawn by a thread that reads the step, so that a step pays nothing for it."""

    def start(self, state: RunState) -> None:
        from tqdm import tqdm

        self._cell, self._loss, self._closed = _Cell() if in_notebook() else None, "", threading.Event()
        columns, rows = (120, 20) if self._cell else shutil.get_terminal_size()
        self._bar = tqdm(
            total=state.last_step,
            file=self._cell or sys.stderr,
            bar_format="{bar:20} {desc}",
            ncols=columns - 1,
            nrows=rows,
            leave=self._cell is not None,
            position=0 if self._cell else None,
        )
        super().start(state)
        self._thread = threading.Thread(target=self._redraw, name="polytrain-progress", daemon=True)
        self._thread.start()

    def _redraw(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(_REDRAW_SECONDS)
            self._bar.n = self._state.step
            self._bar.set_description_str(self._status(self._loss))

    def _say(self, text: str) -> None:
        self._bar.write(text, sys.stdout if self._cell else sys.stderr)

    def _is_overdue(self) -> bool:
        return False

    def log_scalars(self, line: Mapping[str, float]) -> None:
        if "train/loss" in line:
            self._loss = f"loss {line['train/loss']:.4g}"
        super().log_scalars(line)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._bar.close()
        super().close()


class _Cell:
    """A notebook's output that shows the last line written to it. tqdm's own needs ipywidgets."""

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if text.strip():
            self._output.update({"text/plain": text.strip("\r\n")}, raw=True)


def _spent(state: RunState) -> tuple[float, float, float]:
    return state.data_seconds, state.eval_seconds, state.save_seconds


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
