"""Where a run stands, which is what hooks see and act through."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol
from uuid import uuid4

import numpy as np

from polytrain.checkpoint.base import Checkpoint
from polytrain.data.loading.fingerprints import Fingerprint
from polytrain.distributed.cancellation import NEVER, Cancellation
from polytrain.runs.folder import RunFolder
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.storage.writing import Writer
from polytrain.utils.durations import Duration
from polytrain.utils.tree import Tree

History = list[dict[str, float]]
"""Lines of the log, each with its `step` and `epoch`."""
Fingerprints = dict[str, Fingerprint | None]
"""Of the training data under "", and of each validation set under its name."""


class _DataDescription(Protocol):
    fingerprints: Fingerprints | None
    sample_names: Callable[[], Sequence[str]] | None


class Trainer(Protocol):
    """What a hook may ask of the trainer that runs it."""

    strategy: Any
    """The `Strategy`, as it was given or chosen."""
    program: Program
    """The model, the loss, the optimizer, the metrics and the options of a step."""
    out: str | None
    checkpoint: Checkpoint | None
    phases: dict[str, Duration]
    progress: bool
    config: dict[str, Any]

    @property
    def description(self) -> _DataDescription:
        """What a recipe knows of its data."""

    def evaluate(self, data: object, *, batch_size: int | None = None) -> dict[str, float]:
        """Compute the loss and the metrics, as `polytrain.Trainer.evaluate` does."""

    def predict(self, data: object, *, batch_size: int | None = None) -> Tree:
        """Run the model, as `polytrain.Trainer.predict` does."""

    def weights(self) -> dict[str, np.ndarray]:
        """Return copies of the parameters and buffers, by name."""


class _Logger(Protocol):
    writer: Writer

    def add(self, values: Mapping[str, float]) -> dict[str, float]: ...

    def send(self, method: str, *arguments: object) -> None: ...


class Status(StrEnum):
    """How a run stands. Each member equals its name in lower case, so `result.status == "finished"` holds."""

    RUNNING = "running"
    """`fit` has not ended."""
    FINISHED = "finished"
    """The run reached its `epochs` or `steps`."""
    STOPPED = "stopped"
    """A hook ended the run early."""
    INTERRUPTED = "interrupted"
    """A signal ended the run, which was saved."""
    FAILED = "failed"
    """An error ended the run."""


@dataclass
class Due:
    """What is to be done at a sync point, or has been requested for the next one."""

    log: bool = False
    evaluate: bool = False
    save: bool = False
    finish: bool = False
    """The run has reached its `epochs` or `steps`."""
    stop: str | None = None
    """Why a hook ends the run."""
    pause: bool = False
    """The stop ends this call of `fit` only, so a resumed run does not stop again."""
    signal: int | None = None
    """The number of a signal that asks the job to end."""

    def __or__(self, other: "Due") -> "Due":
        return Due(**{name: getattr(other, name) or value for name, value in vars(self).items()})


@dataclass(frozen=True)
class Report:
    """The values of one training step, over all replicas."""

    step: int = 0
    """The number of updates made, including this one."""
    loss: float = float("nan")
    """The loss of the step's batch."""
    terms: Mapping[str, float] = field(default_factory=dict)
    """The named terms that the loss is the sum of."""
    grad_norm: float = float("nan")
    """The norm of the gradient, before clipping."""
    lr: float = float("nan")
    """The learning rate of the step."""
    skipped: bool = False
    """Whether the update was dropped because the gradient was not finite."""
    loss_scale: float | None = None
    """The factor on the loss, or None if the loss is not scaled."""


@dataclass(frozen=True)
class Result:
    """What `Trainer.fit` returns."""

    step: int
    """The number of updates made since the start of the run."""
    metrics: dict[str, float]
    """The latest value of each logged key, such as "val/accuracy"."""
    history: History
    """The lines of the log, each with its `step` and `epoch`."""
    status: Status
    """It equals "finished", or "stopped" if a hook ended the run early."""
    was_idle: bool = field(default=False, compare=False)
    """Whether this went on with a stored run, took no step, and so left its files as they were."""


@dataclass
class RunState:
    """Where a run stands. Hooks and trackers read its attributes, and act through its methods."""

    trainer: Trainer
    """The Trainer of this run."""
    strategy: FullStrategy = field(repr=False)
    """The Trainer's strategy, with defaults for the optional members that it lacks."""
    step: int = 0
    """The number of updates made so far."""
    epoch: int = 0
    """The number of epochs completed."""
    position: int = 0
    """The number of steps made in the current epoch."""
    samples: int = 0
    """The number of samples trained on so far."""
    phase: str | None = None
    """The current one of the Trainer's `phases`, if it has any."""
    evaluated_step: int | None = None
    """The step of the latest evaluation."""
    skipped_steps: int = 0
    """The number of updates dropped because the gradient was not finite."""
    non_finite_streak: int = 0
    """The most steps in a row that were not finite, among the streaks that reach the steps last read from the device."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest value of each logged key."""
    history: History = field(default_factory=list)
    """The lines of the log so far."""

    steps_per_epoch: int | None = None
    """The length of an epoch, or None if the loader has no length."""
    last_step: int | None = None
    """The step at which this `fit` will end, if that is known."""
    out: Path | None = None
    """A local folder for the run's files. It is None without `out`, and on all processes but the first."""
    config: dict[str, Any] = field(default_factory=dict)
    """The run's settings, as `config.yaml` holds them."""
    data_seconds: float = 0.0
    """How long the loop has waited for training data."""
    eval_seconds: float = 0.0
    """How long the loop has evaluated."""
    save_seconds: float = 0.0
    """How long the loop has waited for checkpoints to be saved."""
    validation_names: tuple[str, ...] = ()
    """The names of this `fit`'s validation data, which prefix their scores."""
    is_closing_evaluation: bool = False
    """Whether this evaluation is made only because `fit` ends. An unbroken run would not have made it."""
    should_stop: bool = False
    """Whether all replicas have agreed that this step is the last."""
    status: Status = Status.RUNNING
    """How the run ended, by the time that hooks and trackers are closed."""
    run_id: str = field(default_factory=lambda: uuid4().hex[:16])
    """Tells this run from all others, and stays the same when the run is resumed."""
    requests: Due = field(default_factory=Due, repr=False)
    """For the loop's own use: what this process has requested since the last sync point."""
    due: Due = field(default_factory=Due, repr=False)
    """For the loop's own use: what all processes agreed on at the last sync point."""
    cancellation: Cancellation = field(default=NEVER, repr=False)
    """For the loop's own use: lets a signal cut an evaluation short."""
    swept_iterator: object = field(default=None, repr=False)
    """For the loop's own use: an iterator that `find_lr` has taken batches from."""
    logger: _Logger = field(init=False, repr=False)
    """For the loop's own use. Hooks call `log` and `log_image`."""
    first_step: int = 0
    """The step at which this `fit` began."""
    folder: RunFolder | None = field(default=None, repr=False)
    """The run's folder, whose `write(name, content)` adds a file. It is None wherever `out` is."""
    error: str | None = None
    """Why the run failed, without secrets."""
    wait_for_save: Callable[[], bool] = field(default=lambda: False, repr=False)
    """Tells whether this step has a checkpoint, and waits until that is whole. All processes must call it."""

    @property
    def evaluates(self) -> bool:
        """Whether this `fit` has validation data."""
        return bool(self.validation_names)

    @property
    def rank(self) -> int:
        """The number of this process, counted from 0."""
        return self.strategy.rank

    @property
    def is_chief(self) -> bool:
        """Whether this is the first process, which writes the run's files."""
        return self.rank == 0

    def end_epoch(self) -> None:
        """For the loop's own use."""
        self.epoch, self.position = self.epoch + 1, 0

    def request_stop(self, reason: str = "a hook asked for it") -> None:
        """End the run on all replicas, with an evaluation and a checkpoint.

        With several processes, the run may take about a second of further steps until all have heard of a request.

        Args:
            reason: Recorded in the run's `summary.json`.
        """
        self.requests.stop = reason or "a hook asked for it"

    def request_evaluation(self) -> None:
        """Ask all replicas to evaluate the validation data, beside what `eval_every` schedules."""
        self.requests.evaluate = True

    def request_checkpoint(self) -> None:
        """Ask for a checkpoint, beside those that `checkpoint_every` schedules."""
        self.requests.save = True

    def log(self, values: Mapping[str, float]) -> None:
        """Add numbers to the next line of the log.

        Args:
            values: The numbers, by key.
        """
        self.logger.add(values)

    def log_image(self, name: str, image: np.ndarray) -> None:
        """Send a picture to the trackers.

        Args:
            name: What the trackers show it as.
            image: RGB values as uint8, of shape (height, width, 3).
        """
        self.logger.send("log_image", self.step, name, image)
