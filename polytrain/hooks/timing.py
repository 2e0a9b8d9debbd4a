"""Hooks that measure where a run's time and memory go."""

import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from polytrain.errors import PolytrainError, require_count
from polytrain.hooks.base import Hook
from polytrain.runs import record
from polytrain.state import Report, RunState
from polytrain.step.strategies.defaults import require


class Throughput(Hook):
    """Adds the run's speed and memory to each line of the log.

    `time/data`, `time/steps` and `time/eval` are the seconds since the last line that went into waiting for
    data, into steps and into evaluation. It also logs `samples_per_second` and `peak_memory_mb`.

    Args:
        warmup: The number of steps at the start of each `fit` that are not measured, as they trace and
            allocate.
    """

    waits = False

    def __init__(self, *, warmup: int = 5) -> None:
        self.warmup = require_count("Throughput's warmup", warmup, minimum=0)

    def on_start(self, state: RunState) -> None:
        self._warm_at = state.step + self.warmup
        self._restart(state)

    def after_step(self, state: RunState, report: Report) -> None:
        if state.step <= self._warm_at:
            self._restart(state)

    def before_eval(self, state: RunState) -> None:
        self._eval_started = time.perf_counter()

    def after_eval(self, state: RunState, metrics: Mapping[str, float]) -> None:
        state.log({"time/eval": time.perf_counter() - self._eval_started})

    def before_log(self, state: RunState) -> None:
        ended = self._eval_started if state.evaluated_step == state.step else time.perf_counter()
        if samples := state.samples - self._samples:
            seconds, waited = ended - self._started, state.data_seconds - self._data_seconds
            state.log(
                {"time/data": waited, "time/steps": seconds - waited, "samples_per_second": samples / seconds}
            )
        if peak := state.strategy.peak_memory() or _peak_host_memory():
            state.log({"peak_memory_mb": peak / 2**20})
        self._restart(state)

    def _restart(self, state: RunState) -> None:
        self._started = time.perf_counter()
        self._samples, self._data_seconds = state.samples, state.data_seconds


def _peak_host_memory() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Profiler(Hook):
    """Records a few steps with the framework's own profiler, on the chief.

    Args:
        start: The number of steps that are taken before the trace starts.
        steps: The number of steps in the trace.
        folder: Where the trace is written. By default it is `profile/` in the run's folder.
    """

    waits = False

    def __init__(self, *, start: int = 10, steps: int = 3, folder: str | Path | None = None) -> None:
        self.start, self.steps = require_count("start", start, minimum=0), require_count("steps", steps)
        self.folder = None if folder is None else Path(folder)
        self._trace = ExitStack()

    def on_start(self, state: RunState) -> None:
        require(state.strategy, "profile")
        if state.is_chief and self.folder is None and state.out is None:
            raise PolytrainError(
                "The Profiler has nowhere to write. Give it a folder, or the Trainer an `out`."
            )
        self.after_step(state, Report())

    def after_step(self, state: RunState, report: Report) -> None:
        if state.step == self.start + self.steps:
            self.close()
        elif state.step == self.start and state.is_chief:
            folder = self.folder or Path(state.out or "") / "profile"
            folder.mkdir(parents=True, exist_ok=True)
            if self.folder is None and state.folder is not None:
                self._trace.enter_context(record.adopting(state.folder, folder))
            self._trace.enter_context(state.strategy.profile(folder))

    def close(self) -> None:
        self._trace.close()
