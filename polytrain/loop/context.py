"""What one call of `fit` was given, checked and resolved, for all parts of the loop to share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from polytrain.checkpoint.base import Checkpoint
from polytrain.checkpoint.checked import CheckedStore
from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading.sources import PlannedSource, Source
from polytrain.distributed.replicas import require_same
from polytrain.errors import PolytrainError, require_count, warn
from polytrain.hooks.base import Hook
from polytrain.hooks.runner import HookRunner
from polytrain.loop.logger import Logger
from polytrain.loop.step_statistics import StepStatistics
from polytrain.loop.triggers import Triggers
from polytrain.runs.folder import RunFolder, Start
from polytrain.scheduling.optimizer_settings import GivenSettings
from polytrain.scheduling.schedule import Schedule
from polytrain.state import RunState, Trainer
from polytrain.trackers.base import Tracker
from polytrain.utils.durations import Duration

_ENDLESS_CHECKPOINT_EVERY = "10min"


class ConfiguredTrainer(Trainer, Protocol):
    """The Trainer's settings, which a user may change between two calls of `fit`."""

    out: str | None
    checkpoint: Checkpoint | None
    phases: dict[str, Duration]
    progress: bool
    hooks: list[Hook]
    trackers: list[Tracker]
    config: dict[str, Any]
    _fingerprints: dict[str, Any] | None


@dataclass(frozen=True)
class Run:
    """What goes on from one call of `fit` to the next."""

    state: RunState
    logger: Logger
    statistics: StepStatistics
    given_settings: GivenSettings
    starts: set[Start] = field(default_factory=set)
    """Those that this Trainer made, or went on from."""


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
    class_weight: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            raise PolytrainError("fit does not know where to stop. Pass epochs or steps.")
        for name, value in (("epochs", self.epochs), ("steps", self.steps)):
            if value is not None:
                require_count(name, value, minimum=0)
        if not isinstance(self.resume, (bool, str, os.PathLike)) and self.resume:
            raise PolytrainError(
                f"resume is {self.resume!r}. Give True or a path, and give a store to the Trainer as `checkpoint`."
            )
        if self.resume and self.overwrite:
            raise PolytrainError("resume goes on with a run and overwrite discards it. Choose one.")


class FitContext:
    hooks: HookRunner
    """Set by `Fit`, as some hooks are made from this context."""
    takes_signals = False
    """Whether a signal ends the loop in order."""
    is_provisional = False
    """On the chief: whether this goes on with a stored run, and has not yet changed it."""

    def __init__(
        self,
        trainer: ConfiguredTrainer,
        run: Run,
        train: Source,
        validation: Mapping[str, Source],
        options: FitOptions,
    ) -> None:
        """Whatever can be refused is refused here, before any file is touched."""
        self.trainer, self.program, self.state = trainer, trainer.program, run.state
        self.strategy = run.state.strategy
        self.logger, self.statistics, self.given_settings = run.logger, run.statistics, run.given_settings
        self.train, self.validation, self.options, self.starts = train, validation, options, run.starts
        self.folder = None if trainer.out is None else RunFolder(trainer.out)
        self.user_store = None if trainer.checkpoint is None else CheckedStore(trainer.checkpoint)
        self.store: Checkpoint | None = self.user_store or (self.folder.store if self.folder else None)
        self.fingerprints: dict[str, Any] = {}
        """Of the training data under "", and of each validation set under its name. Taken if the run is stored."""
        self._require_trainable()
        if isinstance(train, IterableSource):
            self._check_epochs_end(train)
            if self.strategy.processes > 1:
                train.agree_on_epochs()
        self.identity = {"seed": self.program.seed, **train.identity()}
        if self.strategy.processes > 1:
            self._require_agreement()
        self.state.steps_per_epoch = train.steps_per_epoch
        batch_size = train.batch_size if isinstance(train, PlannedSource) else options.batch_size
        self.schedule = Schedule(self.program, self.strategy, trainer.phases, train.steps_per_epoch, batch_size)
        self.triggers = Triggers(
            self.state,
            steps=options.steps,
            epochs=options.epochs,
            log_every=options.log_every,
            eval_every=options.eval_every if validation else None,
            checkpoint_every=self._checkpoint_every(),
        )

    def _checkpoint_every(self) -> Duration | None:
        every = self.options.checkpoint_every if self.store else None
        is_endless = isinstance(self.train, IterableSource) and self.train.is_endless
        return _ENDLESS_CHECKPOINT_EVERY if is_endless and str(every).endswith("ep") else every

    def _require_trainable(self) -> None:
        program = self.program
        if program.step is None and (program.loss is None or program.optimizer is None):
            raise PolytrainError(
                "fit needs a loss and an optimizer. Pass both to the Trainer, or compile a Keras model."
            )
        if not program.groups:
            raise PolytrainError("The model has no parameter to train: it has none, or all are frozen.")
        if self.options.resume is True and self.store is None:
            raise PolytrainError(
                "resume=True goes on from `out` or `checkpoint`, and neither is set. Set one, or give resume a path."
            )

    def _check_epochs_end(self, train: IterableSource) -> None:
        options = self.options
        if options.steps is None:
            train.require_end("Say where to stop with steps in place of epochs.")
            if train.loader is self.state.swept_iterator:
                raise PolytrainError(
                    f"{train.reading.name} is an iterator whose first batches find_lr has taken. Make it again."
                )
        if train.is_endless and self.validation and str(options.eval_every).endswith("ep"):
            warn(
                "The training data is endless, so no epoch ends, and only the last step is evaluated. Give eval_every a "
                "number of steps."
            )

    def _require_agreement(self) -> None:
        """Processes that differ in these would wait for each other at different steps."""
        settings = {key: value for key, value in vars(self.options).items() if key != "resume"} | {
            "val": list(self.validation),
            "hooks": [(type(hook).__name__, hook.every) for hook in self.trainer.hooks],
            "having an out": self.folder is not None,
            "having a checkpoint store": self.user_store is not None,
            "class_weight": str(self.options.class_weight),
            "accumulate": "auto" if self.program.auto_accumulate else self.program.accumulate,
        }
        require_same(self.strategy, self.identity | settings)
