"""Saves the run in the background, and deletes the checkpoints that need not stay."""

import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np

from polytrain.checkpoint.snapshot import Snapshot
from polytrain.checkpoint.store import FolderStore
from polytrain.distributed import progress, sharded_runs
from polytrain.distributed.replicas import on_all, on_chief
from polytrain.distributed.watchdog import GRACE_SECONDS
from polytrain.errors import PolytrainError, TrainingDiverged, require_choice, suggest, warn
from polytrain.hooks.base import Hook
from polytrain.hooks.checkpoints import Checkpoints
from polytrain.hooks.guards import EarlyStopping
from polytrain.hooks.internal import LoaderPlace, StepGenerators
from polytrain.hooks.runner import HookRunner
from polytrain.loop import snapshots
from polytrain.loop.plan import FitPlan
from polytrain.loop.run import Run
from polytrain.loop.stored_run import UNFINISHED, StoredRun
from polytrain.loop.validation import Evaluations
from polytrain.state import Report, RunState
from polytrain.utils.sharding import local_values


class Saver(Hook):
    """Does what the run's `Checkpoints` hook says. All processes make the same calls."""

    waits = False

    def __init__(
        self,
        run: Run,
        plan: FitPlan,
        hooks: HookRunner,
        evaluations: Evaluations,
        stored: StoredRun,
        checkpoints: Checkpoints,
    ) -> None:
        assert plan.store is not None
        if checkpoints.phase is not None:
            require_choice("phase", checkpoints.phase, run.state.trainer.phases)
        if checkpoints.frozen_once and plan.user_store is not None:
            raise PolytrainError(
                f"{plan.user_store} gets whole checkpoints. Leave frozen_once out, or save to `out`."
            )
        self._run, self._plan, self._state, self._strategy = run, plan, run.state, run.strategy
        self._hooks, self._evaluations, self._stored, self._store = hooks, evaluations, stored, plan.store
        self._retention = checkpoints.retention
        self._thread = ThreadPoolExecutor(1, "polytrain-checkpoint")
        self._saving: Future[None] | None = None
        self._sharded: sharded_runs.ShardedSave | None = None
        self._saved_step: int | None = None

    def on_start(self, state: RunState) -> None:
        self._saved_at, self._is_known_storable, state.wait_for_save = time.monotonic(), False, self._wait
        if self._strategy.is_sharded and isinstance(self._store, FolderStore):
            sharded_runs.require_shared_folder(self._strategy, self._store)
        steps = [step for step in on_chief(self._strategy, self._store.steps) if step <= state.step]
        # A checkpoint that lacks scores is written again once it has them.
        self._is_outdated = self._evaluations.began_unfinished
        self._saved_step = None if self._is_outdated else max(steps, default=None)
        stoppers = [hook.watch for hook in self._hooks if isinstance(hook, EarlyStopping)]
        self._retention.start(state, steps, stoppers)
        retention, best_step = self._retention, self._retention.best_step
        for step, scores in retention.unranked(state, steps).items():
            self.after_score(state, step, scores)
        if best_step not in (None, retention.best_step):
            self._saved_step = None  # the last checkpoint names the best one
            warn(f"The checkpoints are ranked anew, and the best of them is step {retention.best_step}.")
        if self._plan.triggers.is_finished():
            return
        on_all(self._strategy, partial(snapshots.require_storable, self._run, self._hooks, has_stepped=False))
        if isinstance(self._store, FolderStore):
            # Half precision is the least that a weight takes.
            program = self._run.program
            size = 2 * sum(math.prod(program.entries[name].shape) for name in program.trained)
            on_chief(self._strategy, partial(self._store.require_room, size))

    def _gather_states(self) -> None:
        for hook in self._hooks:
            if isinstance(hook, (LoaderPlace, StepGenerators)):
                hook.gather()

    def after_step(self, state: RunState, report: Report) -> None:
        if state.step == state.first_step + 1:
            on_chief(self._strategy, partial(snapshots.require_storable_hooks, self._hooks))
        # Clocks differ between processes, so a time becomes a request.
        saving, seconds = self._saving, self._plan.triggers.save_seconds
        has_failed = saving is not None and saving.done() and saving.exception() is not None
        if has_failed or (seconds is not None and time.monotonic() - self._saved_at >= seconds):
            state.request_checkpoint()

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        self._retention.rank(step, metrics, self._may_be_best(step))

    def _may_be_best(self, step: int) -> bool:
        return self._retention.options["phase"] in (None, self._plan.schedule.phase(max(step - 1, 0)))

    def _contenders(self) -> list[int]:
        """The best steps, and one that may turn out to be among them."""
        awaited = None if self._retention.watch is None else self._evaluations.awaited_step
        return self._retention.best_steps() + ([] if awaited is None else [awaited])

    def after_sync(self, state: RunState) -> None:
        is_due = state.due.save or self._is_outdated or state.step in self._contenders()
        has_stepped, self._is_outdated = state.step > state.first_step, False
        if is_due and not state.should_stop:
            self._save()
        elif has_stepped and not self._is_known_storable and not state.should_stop:
            # An optimizer makes its state in its first step. Reading that waits for the device, as a sync point does.
            self._gather_states()
            on_all(self._strategy, partial(snapshots.require_storable, self._run, self._hooks, has_stepped))
        self._is_known_storable = has_stepped
        if has_stepped and state.evaluated_step == state.step and not state.due.signal:
            self._require_metric()

    def _require_metric(self) -> None:
        """The run is saved first, so that a misspelt name loses nothing."""
        state, watch = self._state, self._retention.given_watch
        if watch is None or self._evaluations.awaited_step is not None or not self._may_be_best(state.step):
            return
        may_come_later = (state.trainer.phases or self._plan.has_user_hooks) and not state.due.finish
        # Only the chief's log counts, as a hook may log there alone.
        if not may_come_later and on_chief(self._strategy, lambda: watch.metric not in state.metrics):
            self.on_end(state)
            raise PolytrainError(
                f"Checkpoints keeps the best by {watch.metric!r}, which the run does not log. "
                f"{suggest(watch.metric, state.metrics)} Mend the name, and resume from step {state.step}."
            )

    def on_end(self, state: RunState) -> None:
        self._save()
        self._wait()

    def close(self) -> None:
        self._state.wait_for_save = lambda: False
        if self._sharded is not None:
            # The run has failed, and the others may be gone.
            self._sharded.wait_at_most(GRACE_SECONDS / 2)
        self._thread.shutdown()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._state.save_seconds += time.perf_counter() - started

    def _wait(self) -> bool:
        if self._saved_step != self._state.step:
            return False
        with self._timed():
            self._finish_saving()
        return True

    def _save(self) -> None:
        state, strategy = self._state, self._strategy
        if self._saved_step == state.step:
            return
        with self._timed():
            # One save at a time bounds the memory, and its error reaches every replica here.
            self._finish_saving()
            self._saved_step, self._saved_at = state.step, time.monotonic()
            if state.due.save:
                self._retention.count_scheduled(state.step)
            self._stored.commit()
            self._run.write_summary(UNFINISHED)
            self._gather_states()
            if state.is_chief or strategy.is_sharded:
                self._start_writing()

    def _start_writing(self) -> None:
        strategy = self._strategy
        with progress.excused():
            snapshot = snapshots.take(self._run, self._plan, self._hooks, self._evaluations.is_scoring)
        if strategy.is_sharded and isinstance(self._store, FolderStore):
            self._sharded = sharded_runs.ShardedSave(strategy, self._store, snapshot)
        elif strategy.is_sharded:
            snapshot = sharded_runs.joined(strategy, snapshot)
        if self._state.is_chief or self._sharded is not None:
            # Other buffers may hold infinities on purpose, as a causal mask does.
            finite = {*self._run.program.trained, *strategy.running_statistics()}
            protected = {*self._retention.protected(), *self._contenders()}
            self._saving = self._thread.submit(self._write, snapshot, finite, protected)

    def _finish_saving(self) -> None:
        if self._sharded is not None:
            # The chief's save waits for the others', so it must first hear that none has failed.
            on_all(self._strategy, (lambda: None) if self._state.is_chief else self._await_thread)
            self._sharded.wait_at_most(sharded_runs.VISIBLE_WITHIN_SECONDS)
        on_chief(self._strategy, self._await_thread)
        self._sharded = None

    def _await_thread(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with progress.excused():
                saving.result()

    def _write(self, snapshot: Snapshot, finite: set[str], protected: set[int]) -> None:
        for name, weight in snapshot.weights.items():
            array = local_values(weight)
            if name in finite and array.dtype.kind in "fc" and not np.isfinite(array).all():
                raise TrainingDiverged(
                    f"{name} is not finite at step {snapshot.step}, so that step was not saved and the earlier "
                    "checkpoints were kept. Resume with a lower LR or with clip_norm."
                )
        if self._sharded is not None:
            if (rest := self._sharded.write(snapshot)) is None:
                return
            snapshot = rest
        if self._plan.folder is not None:
            self._plan.folder.publish()  # first, so that no checkpoint is ahead of the logs
        location, keep = self._store.save(snapshot), self._retention.options["keep"]
        for step in [] if keep is None else self._store.steps()[:-keep]:
            if step not in protected:
                self._store.delete(step)
        self._run.logger.send("log_checkpoint", snapshot.step, location)
