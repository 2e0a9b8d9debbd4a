"""One call of `fit`: assembles the loop's hooks, opens the run, and closes it afterwards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from polytrain import trackers
from polytrain.checkpoint.snapshot import Snapshot, decode
from polytrain.checkpoint.store import FolderStore
from polytrain.data.iterables import workers
from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading import fingerprints
from polytrain.data.loading.batch import Batch
from polytrain.data.loading.sample_weights import ClassWeights
from polytrain.data.loading.sources import Source
from polytrain.distributed import sharded_runs
from polytrain.distributed.replicas import (
    is_sharded,
    on_all,
    on_chief,
    own_weights,
    require_weights,
    share_buffers,
)
from polytrain.errors import PolytrainError, require_choice, warn, without_credentials
from polytrain.evaluation import preflight
from polytrain.hooks import reuse
from polytrain.hooks.base import Hook
from polytrain.hooks.checkpoints import Checkpoints
from polytrain.hooks.guards import EarlyStopping, NaNGuard
from polytrain.hooks.internal import LoaderPlace, Scheduling, StepGenerators
from polytrain.hooks.runner import HookRunner, averaged_weights
from polytrain.integrations.ray.report import RayReport
from polytrain.loop import bad_samples, interrupts, resume, run_opening
from polytrain.loop.context import ConfiguredTrainer, FitContext, FitOptions, Run
from polytrain.loop.feeding import Feed
from polytrain.loop.validation import Evaluations
from polytrain.native.models import NativeModel
from polytrain.native.optimizers import NativeOptimizer
from polytrain.runs import record, redaction
from polytrain.scheduling.schedule_check import Length, ScheduleCheck
from polytrain.state import Due, Report, Result, Status
from polytrain.step import splitting
from polytrain.utils import streams

H = TypeVar("H", bound=Hook)


class Fit(FitContext):
    _checkpoints: Checkpoints | None
    _was_cut_off = False

    def __init__(
        self,
        trainer: ConfiguredTrainer,
        run: Run,
        train: Source,
        validation: Mapping[str, Source],
        options: FitOptions,
        previous: Fit | None,
    ) -> None:
        super().__init__(trainer, run, train, validation, options)
        self.evaluations: Evaluations = Evaluations(self, previous.evaluations if previous else None)
        self._trained: dict[str, np.ndarray] = previous._trained if previous else {}
        self._checkpoints = _the_only(trainer.hooks, Checkpoints) or (
            previous._checkpoints if previous else None
        )
        if isinstance(self.program.model, NativeModel):
            self.program.model.is_watched = resume.has_own_hooks(self)
        self._loader_place = LoaderPlace(train) if isinstance(train, IterableSource) else None
        held = train.reading.step_generators() if self.store is not None or options.resume else {}
        self._step_generators = StepGenerators(held, train.reading) if held else None
        self.hooks = HookRunner(self._ordered_hooks(), train.steps_per_epoch)
        phase = self.schedule.phase(self.state.step)
        self._check_targets = preflight.try_source(self.strategy, self.program, train, phase, training=True)
        self._class_weights = None if options.class_weight is None else self._open_class_weights(phase)
        try:
            self.evaluations.preflight(phase)
        except Exception as error:
            if self.strategy.is_out_of_memory(error):
                raise self._out_of_memory() from error
            raise

    def _open_class_weights(self, phase: str | None) -> ClassWeights:
        if self.program.step is not None:
            raise PolytrainError("A step of your own computes its own losses. Weigh the classes there.")
        shard = self.train.first_shard(training=True)
        assert shard is not None
        shard = preflight.probeable(self.strategy, self.program, shard, phase)
        outputs = self.strategy.probe(shard.inputs, phase)
        weights = ClassWeights(self.options.class_weight, self.program.dtype, outputs)
        weights.added_to(shard)
        return weights

    def _ordered_hooks(self) -> list[Hook]:
        optimizers = [part.optimizer for part in self.program.parts.values()]
        given: list[Hook] = [
            Scheduling(own) for own in optimizers if isinstance(own, NativeOptimizer) and own.scheduler
        ]
        given += [
            hook for hook in self.trainer.hooks if not isinstance(hook, (Checkpoints, NaNGuard, RayReport))
        ]
        # polytrain's other hooks hold only what a checkpoint can.
        self._unknown_states = [hook for hook in given if isinstance(hook, Scheduling) or resume.is_users(hook)]
        guard = _the_only(self.trainer.hooks, NaNGuard) or NaNGuard()
        guard._attach(self.statistics, partial(bad_samples.explain, self.train, self.state))
        hooks = [guard, *given, self.evaluations]
        if self.state.step == 0:
            check = ScheduleCheck(optimizers, self.options.epochs)
            if (steps := self.triggers.last_step()) is None:
                hooks.append(check)
            else:
                check.run(Length(steps, self.train.steps_per_epoch))
        hooks += filter(None, (self._loader_place, self._step_generators))
        ray = _the_only(self.trainer.hooks, RayReport)
        # Ray may refer to checkpoints in its own folder, so long as it alone deletes them.
        is_rays = ray is not None and ray._is_in_rays_folder and not _the_only(self.trainer.hooks, Checkpoints)
        if self.store is not None:
            self._checkpoints = self._checkpoints or (Checkpoints(keep=None) if is_rays else Checkpoints())
            if self._checkpoints.phase is not None:
                require_choice("phase", self._checkpoints.phase, self.trainer.phases)
            if self._checkpoints.frozen_once and self.user_store is not None:
                raise PolytrainError(
                    f"{self.user_store} gets whole checkpoints. Leave frozen_once out, or save to `out`."
                )
            stoppers = [hook._watch for hook in given if isinstance(hook, EarlyStopping)]
            self._checkpoints._attach(self, self.store, self.triggers.save_seconds, stoppers)
            hooks.append(self._checkpoints)
        elif self._checkpoints is not None:
            raise PolytrainError(
                "The Checkpoints hook has nowhere to write. Give the Trainer an `out` folder or a `checkpoint` store."
            )
        if ray is not None and ray.enabled:
            ray._attach(self._checkpoints, self.store, is_rays)
            hooks.append(ray)
        return hooks

    @contextmanager
    def running(self, previous: Fit | None, ctrl_c: interrupts.CtrlC) -> Iterator[None]:
        self._ctrl_c, self.takes_signals = ctrl_c, self.store is not None or ctrl_c.is_active
        ctrl_c.hold()
        state, received = self.state, []
        with ExitStack() as stack:
            stack.enter_context(streams.surviving_closed_output())
            if self.folder is not None:
                stack.callback(self.folder.release)
            for source in (self.train, *self.validation.values()):
                if isinstance(source, IterableSource):
                    stack.callback(source.end_workers)
            self._begin(previous)
            if self.takes_signals:
                stack.enter_context(interrupts.interrupting(state, ctrl_c, can_save=self.store is not None))
                stack.enter_context(workers.sheltering())
            self.feed = stack.enter_context(closing(Feed(self.train, state, ctrl_c)))
            try:
                with closing(self.logger), closing(self.hooks), self._noting_status():
                    self._open_records()
                    yield
                if self._was_cut_off:
                    self._commit()
                on_chief(self.strategy, self.logger.writer.require_written)
            except BaseException as error:
                if state.step > self._first_step:
                    with suppress(PolytrainError):  # the run's own error matters more
                        self._commit()
                self.write_summary(Status.FAILED, error=str(error) or type(error).__name__)
                if self.strategy.is_out_of_memory(error):
                    raise self._out_of_memory() from error
                raise
            self.write_summary(state.status)
            if self.folder is not None:
                self._save_shards_if_lost()
                on_chief(self.strategy, partial(self.folder.finish, self._save_if_lost))
            if self.store is not None:
                # A signal that came as the run ended is meant for the whole program, which may have more to do.
                received = self.strategy.gather(state.due.signal or state.requests.signal)
        if number := next(filter(None, received), None):
            is_command = "recipe" in state.config and not self.user_store
            out = self.folder.location if self.folder and is_command else None
            raise interrupts.announce(number, state, out)
        if ctrl_c.presses and state.status is Status.INTERRUPTED:
            raise KeyboardInterrupt
        if averaged := averaged_weights(self.hooks.state_dict()):
            self._trained = own_weights(self.strategy, list(averaged))
            self.strategy.set_weights(averaged)
        share_buffers(self.strategy, self.program)

    def _save_if_lost(self) -> None:
        """The run's folder may have been deleted since the last save."""
        if self.store is not None and not is_sharded(self.strategy) and not self.store.steps():
            self.store.save(self.snapshot())

    def _save_shards_if_lost(self) -> None:
        store, strategy = self.store, self.strategy
        if is_sharded(strategy) and isinstance(store, FolderStore) and not on_chief(strategy, store.steps):
            save = sharded_runs.ShardedSave(strategy, store, snapshot := self.snapshot())
            if (rest := save.write(snapshot)) is not None:
                store.save(rest)

    @contextmanager
    def _noting_status(self) -> Iterator[None]:
        self.state.status = Status.RUNNING
        try:
            yield
        except BaseException:
            self.state.status = Status.FAILED
            raise
        self.state.status = self._status()

    def _out_of_memory(self) -> PolytrainError:
        cause = f"The device ran out of memory at step {self.state.step}"
        if self.program.auto_accumulate is not None:
            return PolytrainError(
                f"{cause}, in work that a smaller batch does not shrink. {splitting.OTHER_WAYS}"
            )
        return PolytrainError(
            f'{cause}. Set accumulate={2 * self.program.accumulate} or "auto", which takes each batch in smaller '
            'parts and gives the same update, or use precision="bf16" or smaller inputs.'
        )

    def _begin(self, previous: Fit | None) -> None:
        state = self.state
        reuse.claim(self.trainer, self.trainer.hooks)
        earlier = previous._checkpoints if previous else None
        if earlier is not None and self._checkpoints is not None and earlier is not self._checkpoints:
            self._checkpoints.load_state_dict(earlier.state_dict())
        if previous is not None and (state.status is Status.FAILED or previous.identity != self.identity):
            self.statistics.forget_skips(state)
        self.strategy.set_weights(self._trained)
        self._trained = {}
        if previous is not None and previous.identity != self.identity and state.position:
            state.epoch, state.position = state.epoch + 1, 0
        if isinstance(self.train, IterableSource):
            self.train.bookmark.is_saved = self.store is not None
            if previous is not None and isinstance(previous.train, IterableSource):
                self.train.bookmark.follow(previous.train.bookmark, state.position)
        else:
            self.train.is_watched = resume.has_own_hooks(self)
        state.should_stop, state.requests, state.due = False, Due(), Due()
        state.evaluated_step, state.is_closing_evaluation = None, False
        state.validation_names = tuple(self.validation)
        state.config = record.recorded(self.trainer.config or run_opening.settings(self))
        if self.store is not None or self.options.resume:
            self.fingerprints = self._fingerprints()
        for source in (self.train, *self.validation.values()):
            if isinstance(source, IterableSource):
                source.mark()
        if self.store is not None or self.options.resume:
            snapshot, history = run_opening.open_run(self, previous)
            if self._checkpoints is not None and previous is not None and self._validates_otherwise(previous):
                self._checkpoints._retention.forget_scores()
            if snapshot is not None:
                self.evaluations.load_state_dict({})
                resume.restore(self, snapshot, history)
                self._note_idle_resume(snapshot)
                if isinstance(self.train, IterableSource):
                    self._resume_loader(self.train)
        require_weights(self.strategy)
        state.out = self.folder.path if self.folder is not None and state.is_chief else None
        state.last_step, self._first_step = self.triggers.last_step(), state.step

    def _fingerprints(self) -> dict[str, Any]:
        if self.trainer._fingerprints is not None:
            return self.trainer._fingerprints
        return {name: source.fingerprint for name, source in {"": self.train, **self.validation}.items()}

    def _validates_otherwise(self, previous: Fit) -> bool:
        before, now = previous.fingerprints, self.fingerprints
        return any(fingerprints.differ(before.get(name), now.get(name)) for name in self.validation)

    def _note_idle_resume(self, snapshot: Snapshot) -> None:
        """Settings that no step will use are not the run's. A run that was killed as it ended is still to be closed."""
        if not self.is_provisional:
            return
        if self.triggers.is_finished():
            self.state.config = decode(snapshot.state["config"], {})
        if self.folder is not None and snapshot.state.get("is_closing"):
            status = record.read_summary(self.folder.root).get("status")
            self._was_cut_off = status not in (Status.FINISHED, Status.STOPPED)

    def _commit(self) -> None:
        if self.is_provisional:
            run_opening.commit(self, self._first_step)

    def paused_source(self, data: Any, options: FitOptions) -> Source | None:
        """This fit's loader, if the next is given it too and can go on with the same pass."""
        train, state = self.train, self.state
        if options.overwrite or options.resume not in (False, True) or not isinstance(train, IterableSource):
            return None
        is_same = options.batch_size == self.options.batch_size
        return train if is_same and train.goes_on(data, state.epoch, state.position) else None

    def _resume_loader(self, train: IterableSource) -> None:
        state = self.state
        if self._loader_place is not None and self._loader_place.was_loaded:
            return
        # Release 0.1.0 gave each process all of a loader that is now dealt out, so its epochs were longer.
        if train.is_dealt and train.steps_per_epoch and state.position >= train.steps_per_epoch:
            state.epoch, state.position = state.epoch + 1, 0
        if state.position and state.is_chief:
            warn(
                f"The run stopped {state.position} steps into an epoch of your own loader, and its checkpoint does not "
                "hold the loader's order. Unless that is the same now, this epoch sees some samples twice and others "
                "not at all."
            )

    def _open_records(self) -> None:
        if self.state.out is not None:
            state, devices = self.state, self.strategy.describe()
            state.run_id = record.write_start(
                self.logger.folder, state.step, state.run_id, state.config, devices
            )
            self.write_summary(run_opening.UNFINISHED)
        if self.state.is_chief:
            if not self.is_provisional:
                run_opening.commit(self, self._first_step)
            self.logger.open(trackers.for_run(self.trainer.trackers, self.state, self.trainer.progress))

    def next_batch(self) -> Batch | None:
        """None if there is none, after which `without_batch` tells what is due."""
        if self.is_provisional and self.state.step > self._first_step:
            self._commit()
        if (batch := self.feed.next()) is None:
            return None
        for micro_batch in batch.shards:
            for shard in micro_batch:
                self._check_targets(shard.targets)
        if self._class_weights is not None:
            batch = batch._replace(
                shards=[list(map(self._class_weights.added_to, own)) for own in batch.shards]
            )
        return batch

    def without_batch(self) -> Due | None:
        due = self.triggers.agree(Due()) if self.feed.has_failed else self._end_epoch(Due())
        return None if due == Due() else due

    def with_epochs_end(self, due: Due) -> Due:
        """Adds what the end of an epoch makes due, so that a step has one line in the log and one checkpoint."""
        may_look = (due.log or due.save) and not (due.evaluate or self.state.should_stop)
        return self._end_epoch(due) if may_look and self.feed.ends_unannounced() else due

    def _end_epoch(self, due: Due) -> Due:
        """For a loader whose end was not known when its last step was counted."""
        state = self.state
        if self.program.logs_as_keras:
            self.read_device()  # Keras's means are of one epoch
        state.epoch, state.position = state.epoch + 1, 0
        self.hooks.after_step(state, self.read_device, epochs_only=True)
        return self.triggers.after_epoch(due)

    def read_device(self) -> Report:
        self.statistics.read(self.state, self.schedule.lr(max(self.state.step - 1, 0)))
        return self.statistics.report

    def write_log(self) -> None:
        state = self.state
        if self.evaluations.missed is not None:
            # The resumed run writes this line, with its scores.
            return
        if means := self.statistics.take_means():
            state.log(means | {"train/skipped_steps": state.skipped_steps})
            if (scale := self.statistics.report.loss_scale) is not None:
                state.log({"train/loss_scale": scale})
            if (auto := self.program.auto_accumulate) is not None and auto.size is not None:
                state.log({"train/micro_batch_size": auto.size})
            state.log(self.schedule.logged_rates(state.step - 1))
        self.hooks.before_log(state)
        self.logger.write_line()

    def require_storable_hooks(self) -> None:
        on_chief(self.strategy, partial(resume.require_storable_hooks, self._unknown_states))

    def require_savable(self) -> None:
        is_first = self.state.step == self._first_step
        if is_first and self.triggers.is_finished():
            return
        self.require_storable_hooks()
        on_all(self.strategy, partial(resume.require_storable, self))
        if not is_first and self._loader_place is not None:
            self._loader_place.gather()
            resume.require_storable_hooks([self._loader_place])
        if is_first and isinstance(store := self.store, FolderStore):
            # Half precision is the least that a weight takes.
            size = 2 * sum(math.prod(self.program.entries[name].shape) for name in self.program.trained)
            on_chief(self.strategy, partial(store.require_room, size))

    def may_log_new_keys(self) -> bool:
        return bool(self.trainer.phases) or resume.has_own_hooks(self)

    def prepare_snapshot(self) -> None:
        self._commit()
        self.write_summary(run_opening.UNFINISHED)
        if self._loader_place is not None:
            self._loader_place.gather()
        if self._step_generators is not None:
            self._step_generators.gather()

    def snapshot(self) -> Snapshot:
        assert self._checkpoints is not None
        return resume.take(self, self.evaluations.async_metrics.step is not None, self._checkpoints.frozen_once)

    def publish_logs(self) -> None:
        if self.folder is not None:
            self.folder.publish()

    def phase_at(self, step: int) -> str | None:
        return self.schedule.phase(step)

    def awaited_step(self) -> int | None:
        return self.evaluations.awaited_step

    def began_unscored(self) -> bool:
        return self.evaluations.catches_up

    def note_loaded(self, weights: Mapping[str, np.ndarray]) -> None:
        """The next `fit` starts from these, and so does a moving average."""
        self._trained = {name: array for name, array in self._trained.items() if name not in weights}
        reuse.claim(self.trainer, self.trainer.hooks)
        self.hooks.replace_averaged(weights)

    def _status(self) -> Status:
        due = self.state.due
        if self.evaluations.is_unfinished or not (due.finish or due.stop):
            return Status.INTERRUPTED
        return Status.FINISHED if due.finish else Status.STOPPED

    def write_summary(self, status: str, **details: Any) -> None:
        if self.state.out is None or self.folder is None or not self.folder.is_claimed:
            return
        if status is Status.STOPPED:
            details["reason"] = self.state.due.stop
        if "error" in details:
            details["error"] = redaction.redacted_error(details["error"], record.plain(self.trainer.config))
        if self.user_store is not None:
            details["checkpoint_store"] = without_credentials(self.user_store.name)
        if self._checkpoints is not None and self._checkpoints.best_step is not None:
            details["best_step"] = self._checkpoints.best_step
        state = self.state
        summary = {
            "status": status,
            "step": state.step,
            "epoch": state.epoch,
            **details,
            "metrics": state.metrics,
        }
        record.write_summary(self.logger.folder, summary)

    def result(self) -> Result:
        return Result(self.state.step, dict(self.state.metrics), list(self.state.history), self._status())


def _the_only(hooks: Iterable[Hook], kind: type[H]) -> H | None:
    found = [hook for hook in hooks if isinstance(hook, kind)]
    if len(found) > 1:
        raise PolytrainError(
            f"hooks holds {len(found)} {kind.__name__} hooks, and a run has one. Keep one of them."
        )
    return found[0] if found else None
