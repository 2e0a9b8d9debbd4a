"""A framework's own optimizer and LR scheduler."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from polytrain.durations import Duration
from polytrain.errors import PolytrainError
from polytrain.native import keras
from polytrain.native.models import type_name
from polytrain.optim import Optimizer
from polytrain.protocols import Hook
from polytrain.state import Report, RunState


@dataclass(frozen=True)
class NativeOptimizer:
    """A torch or Keras optimizer. A torch `scheduler` is advanced `every` so often, or with `watch` after each
    evaluation, which gives it that metric.
    """

    optimizer: Any
    scheduler: Any = None
    _: KW_ONLY
    every: Duration = 1
    watch: str | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.optimizer, "param_groups") and not keras.is_a(self.optimizer, "Optimizer"):
            raise PolytrainError(
                f"The optimizer is a {type_name(self.optimizer)}. Give one of polytrain's, such as optim.Adam(), or one "
                "of torch or Keras."
            )
        if self.scheduler is not None and getattr(self.scheduler, "optimizer", None) is not self.optimizer:
            raise PolytrainError("The scheduler does not belong to this optimizer. Make it from that one.")
        if hasattr(self.scheduler, "patience") and self.watch is None:
            raise PolytrainError(
                f"{type(self.scheduler).__name__} follows a metric. Name it: "
                'NativeOptimizer(optimizer, scheduler, watch="val/loss").'
            )


def as_optimizer(given: Any) -> Optimizer | NativeOptimizer | None:
    if given is None or isinstance(given, (Optimizer, NativeOptimizer)):
        return given
    if isinstance(given, Sequence) and len(given) == 2:
        return NativeOptimizer(*given)
    is_scheduler = hasattr(given, "optimizer") and not hasattr(given, "param_groups")
    return NativeOptimizer(given.optimizer, given) if is_scheduler else NativeOptimizer(given)


class Scheduling(Hook):
    waits = False

    def __init__(self, native: NativeOptimizer) -> None:
        self.every, self._scheduler, self._watch = native.every, native.scheduler, native.watch

    def after_step(self, state: RunState, report: Report) -> None:
        if hasattr(
            self._scheduler, "step_update"
        ):  # timm's are told the time, and use the unit that they count
            self._scheduler.step_update(state.step)
            self._scheduler.step(state.epoch)
        elif self._watch is None:
            self._scheduler.step()

    def after_score(self, state: RunState, step: int, metrics: Mapping[str, float]) -> None:
        # A run that was not stopped here would not have made this evaluation.
        if self._watch is None or state.is_closing_evaluation:
            return
        if self._watch not in metrics:
            raise PolytrainError(f"The scheduler watches {self._watch!r}. Choose from {', '.join(metrics)}.")
        self._scheduler.step(metrics[self._watch])

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(saved)
