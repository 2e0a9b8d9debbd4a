"""Saves the run in the background, and decides which checkpoints stay."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from polytrain import durations
from polytrain.distributed.replicas import on_chief
from polytrain.errors import PolytrainError, require_choice, require_count, warn
from polytrain.hooks.watch import Watch
from polytrain.protocols import Checkpoint, Hook
from polytrain.state import Report, RunState

if TYPE_CHECKING:
    from polytrain.checkpoint.snapshot import Snapshot
    from polytrain.fitting import Fit
    from polytrain.runs.folder import RunFolder


class Checkpoints(Hook):
    """Keeps the last `keep` checkpoints (None: all), the `keep_best` best by the metric `best`, and every
    `keep_every`th one. With `phase`, only evaluations in that phase can be the best.

    A run with `out` always has this hook; `checkpoint_every` says when it saves.
    """

    waits = False

    def __init__(
        self,
        *,
        keep: int | None = 2,
        best: str | None = None,
        mode: str | None = None,
        keep_best: int = 1,
        keep_every: int | None = None,
        phase: str | None = None,
    ) -> None:
        self.phase = phase
        self.keep = None if keep is None else require_count("keep", keep)
        self.keep_best = require_count("keep_best", keep_best)
        self.keep_every = None if keep_every is None else require_count("keep_every", keep_every)
        self._watch = None if best is None else Watch(best, mode)
        self._best: list[tuple[int, float]] = []
        self._permanent: list[int] = []
        self._scheduled = 0
        self._saved_step: int | None = None
        self._saving: Future[None] | None = None
        self._writer: ThreadPoolExecutor | None = None

    @property
    def best_step(self) -> int | None:
        return self._best[0][0] if self._best else None

    def attach(self, fit: Fit, folder: RunFolder) -> None:
        self._fit, self._folder = fit, folder
        if self.phase is not None:
            require_choice("phase", self.phase, fit.trainer.phases)
        every = fit.options.checkpoint_every
        self._seconds = None if every is None else durations.to_seconds(every, "checkpoint_every")
        if every is not None and self._seconds is None:
            fit.agenda.add("save", every, "checkpoint_every")

    def on_start(self, state: RunState) -> None:
        self._writer = ThreadPoolExecutor(1, "polytrain-checkpoint")
        self._saved_at = time.monotonic()
        self._saved_step = on_chief(
            state.trainer.strategy, lambda: max(self._folder.store.steps(), default=None)
        )

    def after_step(self, state: RunState, report: Report) -> None:
        saving = self._saving
        has_failed = saving is not None and saving.done() and saving.exception() is not None
        if has_failed or (self._seconds is not None and time.monotonic() - self._saved_at >= self._seconds):
            state.request_checkpoint()

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        if self.phase is not None and self._fit.timetable.phase(max(step - 1, 0)) != self.phase:
            return
        try:
            if self._watch is None or math.isnan(value := self._watch.value(metrics)):
                return
        except PolytrainError as error:
            # Raising would lose all that was trained since the last save.
            warn(f"No best checkpoint is kept. {error}")
            return
        merit = self._watch.merit
        others = [entry for entry in self._best if entry[0] != step]
        self._best = sorted([*others, (step, value)], key=lambda entry: -merit(entry[1]))[: self.keep_best]

    def after_sync(self, state: RunState) -> None:
        if ("save" in self._fit.due or state.step in self._contenders()) and not state.should_stop:
            self._save(state)

    def _contenders(self) -> list[int]:
        """The best steps, and one that may turn out to be among them."""
        awaited = self._fit.late.step
        return [step for step, _ in self._best] + ([] if self._watch is None or awaited is None else [awaited])

    def on_end(self, state: RunState) -> None:
        self._save(state)
        on_chief(state.trainer.strategy, self._finish_saving)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.shutdown()
        self._writer = self._saving = None

    def _save(self, state: RunState) -> None:
        if self._saved_step == state.step:
            return
        # One save at a time bounds the memory, and its error reaches every replica here.
        on_chief(state.trainer.strategy, self._finish_saving)
        self._saved_step, self._saved_at = state.step, time.monotonic()
        if "save" in self._fit.due:
            self._scheduled += 1
            if self.keep_every is not None and self._scheduled % self.keep_every == 0:
                self._permanent.append(state.step)
        if state.is_chief:
            assert self._writer is not None
            protected = {*self._permanent, *self._contenders()}
            self._saving = self._writer.submit(self._write, state, self._fit.snapshot(), protected)

    def _finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _write(self, state: RunState, snapshot: Snapshot, protected: set[int]) -> None:
        snapshot.require_finite()
        # Logs go first, so that no checkpoint is ahead of them.
        self._folder.publish()
        store: Checkpoint = self._folder.store
        location = store.save(snapshot)
        for step in [] if self.keep is None else store.steps()[: -self.keep]:
            if step not in protected:
                store.delete(step)
        state.logbook.send("log_checkpoint", snapshot.step, location)

    def state_dict(self) -> dict[str, Any]:
        return {
            "metric": self._watch.metric if self._watch else None,
            "best": self._best,
            "permanent": self._permanent,
            "scheduled": self._scheduled,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._permanent, self._scheduled = saved["permanent"], saved["scheduled"]
        if self._watch is not None and saved["metric"] == self._watch.metric:
            self._best = saved["best"]
        else:
            # The best by a metric that is no longer watched is not thrown away.
            self._permanent += [step for step, _ in saved["best"]]
