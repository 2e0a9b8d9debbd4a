"""Where a run stands, which is what hooks see and act through."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

    from polytrain.data.batch import Batch
    from polytrain.logbook import Logbook
    from polytrain.protocols import Trainer


@dataclass(frozen=True)
class Report:
    """One step, over all replicas."""

    step: int = 0
    loss: float = float("nan")
    terms: Mapping[str, float] = field(default_factory=dict)
    grad_norm: float = float("nan")
    """Before clipping."""
    lr: float = float("nan")
    skipped: bool = False
    """Whether the update was dropped because the gradient was not finite."""
    loss_scale: float | None = None


@dataclass(frozen=True)
class Result:
    step: int
    metrics: dict[str, float]
    """The latest value of each logged key."""
    history: list[dict[str, float]]
    """The lines of the log."""
    status: str
    """"finished", or "stopped" when a hook ended the run early."""


@dataclass
class RunState:
    trainer: Trainer
    step: int = 0
    """Updates made so far."""
    epoch: int = 0
    """Epochs completed."""
    position: int = 0
    """Steps made in the current epoch."""
    samples: int = 0
    phase: str | None = None
    evaluated_step: int | None = None
    skipped_steps: int = 0
    non_finite_streak: int = 0
    """The longest row of non-finite steps that reaches into those last read from the device."""
    metrics: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)

    steps_per_epoch: int | None = None
    last_step: int | None = None
    """Where this `fit` will end, if that is known."""
    out: Path | None = None
    """A local folder for the run's files. None on all replicas but the chief, and without `out`."""
    config: dict[str, Any] = field(default_factory=dict)
    data_seconds: float = 0.0
    """Time that the loop has waited for training data."""
    evaluates: bool = False
    """Whether this `fit` has validation data."""
    is_closing_evaluation: bool = False
    """The evaluation is made only because this `fit` ends, so a run that is resumed from here has one more."""
    should_stop: bool = False
    """All replicas have agreed that this step is the last."""
    requests: dict[str, Any] = field(default_factory=dict, repr=False)
    logbook: Logbook = field(init=False, repr=False)

    @property
    def rank(self) -> int:
        return self.trainer.strategy.rank

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def advance(self, batch: Batch) -> None:
        self.step += 1
        self.samples += batch.rows
        if batch.ends_epoch:
            self.epoch, self.position = self.epoch + 1, 0
        else:
            self.position += 1

    def request_stop(self, reason: str = "a hook asked for it") -> None:
        """End the run on all replicas, with an evaluation and a checkpoint."""
        self.requests["stop"] = reason

    def request_evaluation(self) -> None:
        self.requests["evaluate"] = True

    def request_checkpoint(self) -> None:
        self.requests["save"] = True

    def log(self, values: Mapping[str, float]) -> None:
        """Add to the next line of the log."""
        self.logbook.add(values)

    def log_image(self, name: str, image: np.ndarray) -> None:
        """Send an RGB picture, uint8 of shape (height, width, 3), to the trackers."""
        self.logbook.send("log_image", self.step, name, image)
