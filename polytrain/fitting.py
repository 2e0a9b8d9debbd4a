"""One call of `fit`: checks what it was given, assembles the loop's parts, and puts them away afterwards."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from polytrain import evaluation, trackers
from polytrain.agenda import Agenda
from polytrain.checkpoint import resuming
from polytrain.data.sources import PlannedSource, ReadySource, Source
from polytrain.distributed.replicas import on_chief, require_same, share_buffers
from polytrain.errors import PolytrainError, require_count, warn
from polytrain.hooks.checkpoints import Checkpoints
from polytrain.hooks.dispatch import Hooks
from polytrain.hooks.guards import NaNGuard
from polytrain.late_scores import LateScores
from polytrain.native.optimizers import NativeOptimizer, Scheduling
from polytrain.runs import record, signals
from polytrain.runs.folder import RunFolder
from polytrain.state import Report, Result, RunState
from polytrain.timetable import Timetable

if TYPE_CHECKING:
    import numpy as np

    from polytrain.checkpoint.snapshot import Snapshot
    from polytrain.data.batch import Batch
    from polytrain.durations import Duration
    from polytrain.ledger import Ledger
    from polytrain.protocols import Hook
    from polytrain.trainer import Trainer


@dataclass(frozen=True)
class FitOptions:
    epochs: int | None
    steps: int | None
    batch_size: int | None
    eval_every: Duration | None
    log_every: Duration
    checkpoint_every: Duration | None
    resume: bool | str | os.PathLike[str]
    overwrite: bool

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            raise PolytrainError("fit does not know where to stop. Pass epochs or steps.")
        for name, value in (("epochs", self.epochs), ("steps", self.steps)):
            if value is not None:
                require_count(name, value, minimum=0)
        if self.resume and self.overwrite:
            raise PolytrainError("resume goes on with a run and overwrite discards it. Choose one.")


class Fit:
    _checkpoints: Checkpoints | None

    def __init__(
        self,
        trainer: Trainer,
        state: RunState,
        ledger: Ledger,
        train: Source,
        validation: Mapping[str, Source],
        options: FitOptions,
        previous: Fit | None,
    ) -> None:
        """Whatever can be refused is refused here, before any file is touched."""
        self.trainer, self.strategy, self.state, self.ledger = trainer, trainer.strategy, state, ledger
        self.train, self.validation, self.options = train, validation, options
        self.due: dict[str, Any] = {}
        self.late = LateScores(state)
        self._continues = previous is not None
        self._trained: dict[str, np.ndarray] = previous._trained if previous else {}
        _check_trainable(trainer, options)
        if isinstance(train, ReadySource) and self.strategy.processes > 1:
            train.match_lengths(self.strategy.gather(train.length))
        self.identity = {"seed": trainer.program.seed, **train.identity()}
        if self.strategy.processes > 1:
            self._require_agreement()
        self._data_changed = previous is not None and previous.identity != self.identity
        state.steps_per_epoch = train.steps_per_epoch
        batch_size = train.batch_size if isinstance(train, PlannedSource) else options.batch_size
        self.timetable = Timetable(
            trainer.program, self.strategy, trainer.phases, train.steps_per_epoch, batch_size
        )
        self.agenda = Agenda(
            self.strategy,
            state,
            steps=options.steps,
            epochs=options.epochs,
            log_every=options.log_every,
            eval_every=options.eval_every if validation else None,
        )
        self.folder = None if trainer.out is None else RunFolder(trainer.out)
        earlier = previous._checkpoints if previous else None
        self._checkpoints = _the_only(trainer.hooks, Checkpoints) or earlier
        self.hooks = Hooks(self._ordered_hooks(), train.steps_per_epoch)
        self._preflight()

    def _require_agreement(self) -> None:
        """Processes that differ in these would wait for each other at different steps."""
        options = {key: value for key, value in vars(self.options).items() if key != "resume"}
        hooks = [(type(hook).__name__, hook.every) for hook in self.trainer.hooks]
        settings = {"val": list(self.validation), "hooks": hooks, "having an out": self.trainer.out is not None}
        require_same(
            self.strategy, self.identity | options | settings | {"accumulate": self.trainer.program.accumulate}
        )

    def _ordered_hooks(self) -> list[Hook]:
        optimizers = [part.optimizer for part in self.trainer.program.parts.values()]
        given: list[Hook] = [
            Scheduling(own) for own in optimizers if isinstance(own, NativeOptimizer) and own.scheduler
        ]
        given += [hook for hook in self.trainer.hooks if not isinstance(hook, (Checkpoints, NaNGuard))]
        hooks = [_the_only(self.trainer.hooks, NaNGuard) or NaNGuard(), *given]
        if self.folder is not None:
            self._checkpoints = self._checkpoints or Checkpoints()
            self._checkpoints.attach(self, self.folder)
            hooks.append(self._checkpoints)
        elif self._checkpoints is not None:
            raise PolytrainError("The Checkpoints hook has nowhere to write. Give the Trainer an `out` folder.")
        return hooks

    def _preflight(self) -> None:
        strategy, program, phase = self.strategy, self.trainer.program, self.timetable.phase(self.state.step)
        self._check_targets = evaluation.preflight(strategy, program, self.train, phase, training=True)
        self._validation_checks = {}
        for name, source in self.validation.items():
            if isinstance(source, ReadySource) and source.runs_once and self.options.eval_every is not None:
                raise PolytrainError(
                    f"{source.reading.name} is an iterator, which only the first evaluation could read. Pass an object "
                    "whose __iter__ starts afresh."
                )
            self._validation_checks[name] = evaluation.preflight(
                strategy, program, source, phase, training=False
            )
            evaluation.rehearse(strategy, program, source, phase)

    @contextmanager
    def running(self) -> Iterator[None]:
        state = self.state
        with ExitStack() as stack:
            if self.folder is not None:
                stack.callback(self.folder.release)
            self._begin()
            if self.folder is not None:
                stack.enter_context(signals.interrupting(state))
            self._batches = stack.enter_context(
                closing(self.train.batches(state.step, state.epoch, state.position))
            )
            try:
                with closing(state.logbook), closing(self.hooks):
                    self._open_records()
                    yield
            except BaseException as error:
                self.write_summary("failed", error=str(error) or type(error).__name__)
                if self.strategy.is_out_of_memory(error):
                    raise self._out_of_memory() from error
                raise
            self.write_summary(self._status())
            if self.folder is not None:
                on_chief(self.strategy, self.folder.publish)
        if self._status() == "interrupted":
            assert self.folder is not None
            raise signals.announce(self.due["interrupt"], state, self.folder.location)
        if offered := self.hooks.offered_weights():
            self._trained = self.strategy.weights(list(offered))
            self.strategy.set_weights(offered)
        share_buffers(self.strategy, self.trainer.program)

    def _out_of_memory(self) -> PolytrainError:
        return PolytrainError(
            f"The device ran out of memory at step {self.state.step}. Set accumulate="
            f"{2 * self.trainer.program.accumulate}, which takes each batch in smaller parts and gives the same "
            'update, or use precision="bf16" or smaller inputs.'
        )

    def _begin(self) -> None:
        state = self.state
        self.strategy.set_weights(self._trained)
        self._trained = {}
        if self._data_changed and state.position:
            state.epoch, state.position = state.epoch + 1, 0
        state.should_stop, state.requests = False, {}
        state.evaluated_step, state.evaluates, state.is_closing_evaluation = None, bool(self.validation), False
        state.config = self.trainer.config or record.settings(self.trainer, self.options, self.identity)
        if self.folder is not None or self.options.resume:
            snapshot, history = on_chief(self.strategy, lambda: resuming.open_run(self, self._continues))
            if snapshot is not None:
                resuming.restore(self, snapshot)
                state.history = history
                if isinstance(self.train, ReadySource) and state.position:
                    warn(
                        f"Resuming {state.position} steps into an epoch of your own loader. Unless it repeats its order, "
                        "this epoch sees some samples twice and others not at all. Pass the data set to be exact."
                    )
        state.out = self.folder.path if self.folder is not None and state.is_chief else None
        state.last_step = self.agenda.last_step()

    def _open_records(self) -> None:
        if self.state.out is not None:
            record.write_start(self.state)
            self.write_summary("running")
        if self.state.is_chief:
            self.state.logbook.open(trackers.for_run(self.trainer.trackers, self.state, self.trainer.progress))

    def next_batch(self) -> Batch:
        started = time.perf_counter()
        batch = next(self._batches)
        for micro_batch in batch.shards:
            for shard in micro_batch:
                self._check_targets(shard.targets)
        self.state.data_seconds += time.perf_counter() - started
        return batch

    def read_device(self) -> Report:
        self.ledger.read(self.state, self.timetable.lr(max(self.state.step - 1, 0)))
        return self.ledger.report

    def evaluate(self) -> None:
        state, program = self.state, self.trainer.program
        self.hooks.before_eval(state)
        values: dict[str, Any] = {}
        jobs: evaluation.PutOff = {}
        for name, source in self.validation.items():
            # At the run's end there is nothing to do meanwhile.
            put_off: evaluation.PutOff | None = None if state.should_stop else {}
            check = self._validation_checks[name]
            scores = evaluation.evaluate(self.strategy, program, source, state.phase, check, put_off)
            values |= {f"{name}/{key}": score for key, score in scores.items()}
            jobs |= {f"{name}/{key}".removesuffix("/"): job for key, job in (put_off or {}).items()}
        state.evaluated_step = state.step
        self.hooks.after_eval(state, state.logbook.add(values))
        if jobs:
            self.late.start(jobs)
        else:
            self.hooks.after_score(state, state.step, state.metrics)

    def collect_scores(self, due: dict[str, Any]) -> dict[str, Any]:
        """Log scores that have come from the background, and return `due` with what hooks then ask for.

        The next evaluation waits for them, and so does a later checkpoint, as a resume could not get them again.
        """
        state = self.state
        if self.late.step is None:
            return due
        if arrival := self.late.collect(wait=state.should_stop or "evaluate" in due or "save" in due):
            numbers = state.logbook.write_late(arrival.step, arrival.epoch, arrival.values)
            self.hooks.after_score(state, arrival.step, arrival.earlier | numbers)
            return self.agenda.agree(due)
        return due

    def write_log(self) -> None:
        state = self.state
        if means := self.ledger.take_means():
            state.log(means | {"train/skipped_steps": state.skipped_steps})
            if (scale := self.ledger.report.loss_scale) is not None:
                state.log({"train/loss_scale": scale})
            state.log(self.timetable.logged_rates(state.step - 1))
        self.hooks.before_log(state)
        state.logbook.write_line()

    def snapshot(self) -> Snapshot:
        return resuming.take(self)

    def note_loaded(self, weights: Mapping[str, np.ndarray]) -> None:
        """The next `fit` starts from these, and so does a moving average."""
        self._trained = {name: array for name, array in self._trained.items() if name not in weights}
        self.hooks.replace_offered(weights)

    def _status(self) -> str:
        return "finished" if "finish" in self.due else "stopped" if "stop" in self.due else "interrupted"

    def write_summary(self, status: str, **details: Any) -> None:
        if self.state.out is None:
            return
        if status == "stopped":
            details["reason"] = self.due["stop"]
        if self._checkpoints is not None and self._checkpoints.best_step is not None:
            details["best_step"] = self._checkpoints.best_step
        record.write_summary(self.state, status, details)

    def result(self) -> Result:
        return Result(self.state.step, dict(self.state.metrics), list(self.state.history), self._status())


def _the_only(hooks: Iterable[Hook], kind: type) -> Any:
    found = [hook for hook in hooks if isinstance(hook, kind)]
    if len(found) > 1:
        raise PolytrainError(
            f"hooks holds {len(found)} {kind.__name__} hooks, and a run has one. Keep one of them."
        )
    return found[0] if found else None


def _check_trainable(trainer: Trainer, options: FitOptions) -> None:
    program = trainer.program
    if program.step is None and (program.loss is None or program.optimizer is None):
        raise PolytrainError("fit needs a loss and an optimizer. Pass both to the Trainer.")
    if not program.groups:
        raise PolytrainError("The model has no parameter to train: it has none, or all are frozen.")
    if options.resume is True and trainer.out is None:
        raise PolytrainError("resume=True goes on from `out`, which is not set. Set it, or give resume a path.")
