"""Saves the run in the background, and decides which checkpoints stay."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import EllipsisType
from typing import Any, Protocol

import numpy as np

from polytrain.checkpoint.base import Checkpoint
from polytrain.checkpoint.snapshot import Snapshot
from polytrain.checkpoint.store import FolderStore
from polytrain.distributed import progress, sharded_runs
from polytrain.distributed.replicas import is_sharded, on_all, on_chief
from polytrain.distributed.watchdog import GRACE_SECONDS
from polytrain.errors import PolytrainError, TrainingDiverged, require_count, suggest, warn
from polytrain.hooks.base import Hook
from polytrain.hooks.retention import Retention
from polytrain.hooks.watch import Watch
from polytrain.state import Report, RunState
from polytrain.utils.sharding import local_values


class SavedRun(Protocol):
    """What the Checkpoints hook needs of a call of `fit`."""

    def require_savable(self) -> None:
        """Called on all processes, before the first step and at the first sync point after it."""

    def require_storable_hooks(self) -> None: ...

    def may_log_new_keys(self) -> bool:
        """Whether a later evaluation may log keys that the earlier ones did not."""

    def prepare_snapshot(self) -> None:
        """Called on all processes, where `snapshot` is called on the chief alone unless the run is sharded."""

    def snapshot(self) -> Snapshot: ...

    def publish_logs(self) -> None: ...

    def phase_at(self, step: int) -> str | None: ...

    def awaited_step(self) -> int | None:
        """The step whose scores are still being computed."""

    def began_unscored(self) -> bool:
        """Whether a signal had cut short an evaluation of the checkpoint that this `fit` began from."""


class Checkpoints(Hook):
    """Decides which checkpoints are kept.

    A run with `out` or a checkpoint store always has this hook, so pass one only to change its options. The
    `checkpoint_every` of `fit` says when it saves. It also saves each new best step, and the last step. An
    option that you leave out of a resume, or of a later `fit`, stays as the run had it.

    Args:
        keep: How many of the latest checkpoints to keep. By default it is 2, and None keeps all.
        best: A logged key such as "val/accuracy". The best checkpoints by it are kept too. By default it is the
            metric of the run's `EarlyStopping`, if it has one.
        mode: "min" or "max", for which way is better. By default the metric says.
        keep_best: How many of the best checkpoints to keep. By default it is 1.
        keep_every: With 10, every tenth checkpoint that `checkpoint_every` or a hook asked for is kept for good.
        phase: If given, only an evaluation in this phase can be the best.
        frozen_once: Whether frozen weights are stored once for the run, and not in each checkpoint. By default they
            are for a PEFT model. A store of your own always gets whole checkpoints.

    Examples:
        Keep the last checkpoint and the three most accurate ones:

        >>> hook = Checkpoints(keep=1, best="val/accuracy", keep_best=3)
    """

    waits = False

    def __init__(
        self,
        *,
        keep: int | EllipsisType | None = ...,
        best: str | None = None,
        mode: str | None = None,
        keep_best: int | EllipsisType = ...,
        keep_every: int | EllipsisType | None = ...,
        phase: str | None = None,
        frozen_once: bool | None = None,
    ) -> None:
        self.phase, self.frozen_once = phase, frozen_once
        counts = {"keep": keep, "keep_best": keep_best, "keep_every": keep_every}
        given: dict[str, Any] = {
            name: None if value is None and name != "keep_best" else require_count(name, value)
            for name, value in counts.items()
            if value is not ...
        }
        if best is not None or phase is not None:
            given["phase"] = phase
        self._retention = Retention(given, None if best is None else Watch(best, mode))
        self._saved_step: int | None = None
        self._saving: Future[None] | None = None
        self._writer: ThreadPoolExecutor | None = None
        self._sharded: sharded_runs.ShardedSave | None = None

    @property
    def best_step(self) -> int | None:
        """The step of the best checkpoint so far, or None if there is none."""
        return self._retention.best[0][0] if self._retention.best else None

    def _attach(
        self, run: SavedRun, store: Checkpoint, every_seconds: float | None, stoppers: Sequence[Watch]
    ) -> None:
        self._run, self._store, self._seconds, self._stoppers = run, store, every_seconds, stoppers

    def on_start(self, state: RunState) -> None:
        self._writer = ThreadPoolExecutor(1, "polytrain-checkpoint")
        self._saved_at, self._first_step = time.monotonic(), state.step
        if is_sharded(state.strategy) and isinstance(self._store, FolderStore):
            sharded_runs.require_shared_folder(state.strategy, self._store)
        stored = [step for step in on_chief(state.strategy, self._store.steps) if step <= state.step]
        # A checkpoint that lacks scores is written again once it has them.
        self._is_outdated = self._run.began_unscored()
        self._saved_step = None if self._is_outdated else max(stored, default=None)
        self._retention.start(state, stored, self._stoppers)
        if (watch := self._retention.given_watch) is not None and self.best_step is None:
            watch.require_evaluations(state)
        self._rank_again(state, stored)
        self._run.require_savable()
        self._is_proven = False

    def _rank_again(self, state: RunState, stored: list[int]) -> None:
        before, watch = self.best_step, self._retention.watch
        for step, value in self._retention.unranked(state, stored).items():
            assert watch is not None
            self.after_score(state, step, {watch.metric: value})
        if watch is not None and before not in (None, self.best_step):
            # The last checkpoint names the best one.
            self._saved_step = None
            warn(
                f"This run had ranked its checkpoints by {watch.metric} the other way round. Those that it kept are "
                f"ranked again, and the best of them is step {self.best_step}."
            )

    def after_step(self, state: RunState, report: Report) -> None:
        if state.step == self._first_step + 1:
            self._run.require_storable_hooks()
        saving = self._saving
        has_failed = saving is not None and saving.done() and saving.exception() is not None
        if has_failed or (self._seconds is not None and time.monotonic() - self._saved_at >= self._seconds):
            state.request_checkpoint()

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        self._retention.rank(step, metrics, self._is_eligible(step))

    def _is_eligible(self, step: int) -> bool:
        return self._retention.options["phase"] in (None, self._run.phase_at(max(step - 1, 0)))

    def after_sync(self, state: RunState) -> None:
        is_due = state.due.save or self._is_outdated or state.step in self._contenders()
        self._is_outdated = False
        if is_due and not state.should_stop:
            started = time.perf_counter()
            self._save(state)
            state.save_seconds += time.perf_counter() - started
        elif not self._is_proven and state.step > self._first_step and not state.should_stop:
            # An optimizer makes its state in its first step. Reading that waits for the device, as a sync point does.
            self._run.require_savable()
        self._is_proven = state.step > self._first_step
        if state.evaluated_step == state.step > self._first_step and not state.due.signal:
            self._require_metric(state)

    def _require_metric(self, state: RunState) -> None:
        """The run is saved first, so that a misspelt name loses nothing."""
        watch = self._retention.given_watch
        if watch is None or self._run.awaited_step() is not None or not self._is_eligible(state.step):
            return
        # Only the chief's log counts, as a hook may log there alone.
        is_last_chance = state.due.finish or not self._run.may_log_new_keys()
        if is_last_chance and on_chief(state.strategy, lambda: watch.metric not in state.metrics):
            self._save(state)
            self._finish_saving(state)
            raise PolytrainError(
                f"Checkpoints keeps the best by {watch.metric!r}, which the run does not log. "
                f"{suggest(watch.metric, state.metrics)} Mend the name, and resume from step {state.step}."
            )

    def _contenders(self) -> list[int]:
        """The best steps, and one that may turn out to be among them."""
        awaited = None if self._retention.watch is None else self._run.awaited_step()
        return self._retention.best_steps() + ([] if awaited is None else [awaited])

    def on_end(self, state: RunState) -> None:
        started = time.perf_counter()
        self._save(state)
        self._finish_saving(state)
        state.save_seconds += time.perf_counter() - started

    def close(self) -> None:
        if self._sharded is not None:
            # The run has failed, and the others may be gone.
            self._sharded.wait_at_most(GRACE_SECONDS / 2)
        if self._writer is not None:
            self._writer.shutdown()
        self._writer = self._saving = self._sharded = None

    def _save(self, state: RunState) -> None:
        if self._saved_step == state.step:
            return
        # One save at a time bounds the memory, and its error reaches every replica here.
        self._finish_saving(state)
        self._saved_step, self._saved_at = state.step, time.monotonic()
        if state.due.save:
            self._retention.count_scheduled(state.step)
        self._run.prepare_snapshot()
        strategy = state.strategy
        if not state.is_chief and not is_sharded(strategy):
            return
        with progress.patience():
            snapshot = self._run.snapshot()
        if is_sharded(strategy) and isinstance(self._store, FolderStore):
            self._sharded = sharded_runs.ShardedSave(strategy, self._store, snapshot)
        elif is_sharded(strategy):
            snapshot = sharded_runs.joined(strategy, snapshot)
        if state.is_chief or self._sharded is not None:
            assert self._writer is not None
            protected = {*self._retention.protected(), *self._contenders()}
            self._saving = self._writer.submit(self._write, state, snapshot, _must_be_finite(state), protected)

    def _finish_saving(self, state: RunState) -> None:
        if self._sharded is not None:
            # The chief's save waits for the others', so it must first hear that none has failed.
            on_all(state.strategy, (lambda: None) if state.is_chief else self._await_save)
            self._sharded.wait_at_most(sharded_runs.VISIBLE_WITHIN_SECONDS)
        on_chief(state.strategy, self._await_save)
        self._sharded = None

    def _await_save(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with progress.patience():
                saving.result()

    def _write(self, state: RunState, snapshot: Snapshot, guarded: set[str], protected: set[int]) -> None:
        for name, own in snapshot.weights.items():
            array = local_values(own)
            if name in guarded and array.dtype.kind in "fc" and not np.isfinite(array).all():
                raise TrainingDiverged(
                    f"{name} is not finite at step {snapshot.step}, so that step was not saved and the earlier "
                    "checkpoints were kept. Resume with a lower LR or with clip_norm."
                )
        if self._sharded is not None:
            if (rest := self._sharded.write(snapshot)) is None:
                return
            snapshot = rest
        # Logs go first, so that no checkpoint is ahead of them.
        self._run.publish_logs()
        location = self._store.save(snapshot)
        keep = self._retention.options["keep"]
        for step in [] if keep is None else self._store.steps()[:-keep]:
            if step not in protected:
                self._store.delete(step)
        state.logger.send("log_checkpoint", snapshot.step, location)

    def state_dict(self) -> dict[str, Any]:
        return self._retention.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._retention.load_state_dict(saved)


def _must_be_finite(state: RunState) -> set[str]:
    """Other buffers may hold infinities on purpose, as a causal mask does."""
    statistics = state.strategy.built.running_statistics() if hasattr(state.strategy, "built") else ()
    return {*state.trainer.program.trained, *statistics}
