"""A framework's own optimizer and LR scheduler, and the interfaces through which the core reads and sets them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from polytrain import backends
from polytrain.errors import PolytrainError
from polytrain.native.models import type_name
from polytrain.optim.base import Optimizer
from polytrain.schedules import LRSchedule
from polytrain.utils.durations import Duration
from polytrain.utils.tree import Tree

GroupSettings = list[dict[str, object]]
"""The plain values of each group of parameters. Its rate is "lr", and "initial_lr" once a scheduler has moved that."""
SchedulerState = dict[str, Tree]


class SchedulePreview(NamedTuple):
    """A copy of a scheduler, which runs ahead without moving the optimizer."""

    name: str
    groups: int
    rates: Iterator[float]
    """The highest rate among the groups, now and after each advance."""
    cycles_in_steps: bool
    """Whether it is known to be meant to rise and fall within an epoch."""
    is_single_decay: bool
    """Whether it is known never to be meant to rise."""


class SchedulerControls(Protocol):
    """A framework's LR scheduler."""

    needs_metric: bool
    """Whether it can only be advanced by `observe`."""

    def advance(self, step: int, epoch: int) -> None:
        """After an interval, when the run has taken so many steps and epochs."""

    def observe(self, value: float, step: int, epoch: int) -> None:
        """After an evaluation, for one that watches a metric."""

    def state_dict(self) -> SchedulerState: ...

    def load_state_dict(self, saved: SchedulerState) -> None: ...

    def with_progress(self, saved: SchedulerState) -> SchedulerState:
        """Its present settings, with what the `saved` one had observed."""

    def catch_up(self, saved: SchedulerState, advances: int, step: int, epoch: int) -> bool:
        """Bring it to where a run was saved, and tell whether it is another schedule than the `saved` one."""

    def preview(self) -> SchedulePreview | None:
        """None if it cannot be copied, or cannot mistake steps for epochs."""


class OptimizerControls:
    """A framework's optimizer, with its scheduler. Each adapter derives from this."""

    scheduler: SchedulerControls | None = None
    applies_constraints = False
    """Whether it applies the weights' constraints itself."""
    is_standard = False
    """Whether it is one of the framework's own classes, which never move their settings."""

    def settings(self) -> GroupSettings:
        raise NotImplementedError

    def set_settings(self, group: int, values: Mapping[str, object]) -> None:
        raise NotImplementedError

    def schedules(self) -> list[LRSchedule]:
        """The functions of the step that it holds in place of rates."""
        return []

    def sweeping(self) -> AbstractContextManager[list[float]]:
        """Gives the rates that the user chose. Inside, each group's "lr" may be set, and is then put back."""
        raise NotImplementedError


def _controls_for(optimizer: object, scheduler: object = None) -> OptimizerControls | None:
    return backends.ask(lambda backend: backend.adopt_optimizer(optimizer, scheduler))


@dataclass(frozen=True)
class NativeOptimizer:
    """A torch or Keras optimizer, with a torch scheduler and the rule for advancing it.

    A Trainer also takes a bare optimizer, or a pair of optimizer and scheduler. You need this class only to set
    `every` or `watch`.

    Args:
        optimizer: A `torch.optim.Optimizer` or a Keras optimizer.
        scheduler: A torch learning-rate scheduler that was made from `optimizer`.
        every: The interval at which the scheduler is advanced, in steps or in epochs as in `"1ep"`. By default
            it is advanced at every step, and one that was plainly written for epochs is refused.
        watch: The key of a metric, such as `"val/loss"`. The scheduler is then advanced after each evaluation
            and given that value, as `ReduceLROnPlateau` needs.
    """

    optimizer: Any
    scheduler: Any = None
    _: KW_ONLY
    every: Duration | None = None
    watch: str | None = None

    @property
    def interval(self) -> Duration:
        """How often the scheduler is advanced."""
        return 1 if self.every is None else self.every

    @cached_property
    def controls(self) -> OptimizerControls:
        """What polytrain reads and sets the optimizer and the scheduler through."""
        if (controls := _controls_for(self.optimizer, self.scheduler)) is None:
            raise PolytrainError(
                f"The optimizer is a {type_name(self.optimizer)}. Give one of polytrain's, such as optim.Adam(), or one "
                "of torch or Keras."
            )
        return controls

    def __post_init__(self) -> None:
        scheduler = self.controls.scheduler
        if self.scheduler is not None and scheduler is None:
            raise PolytrainError("The scheduler does not belong to this optimizer. Make it from that one.")
        if scheduler is not None and scheduler.needs_metric and self.watch is None:
            raise PolytrainError(
                f"{type(self.scheduler).__name__} follows a metric. Name it: "
                'NativeOptimizer(optimizer, scheduler, watch="val/loss").'
            )


def as_optimizer(given: Any) -> Optimizer | NativeOptimizer | None:
    if given is None or isinstance(given, (Optimizer, NativeOptimizer)):
        return given
    if isinstance(given, Sequence) and len(given) == 2:
        return NativeOptimizer(*given)
    is_scheduler = hasattr(given, "optimizer") and _controls_for(given) is None
    return NativeOptimizer(given.optimizer, given) if is_scheduler else NativeOptimizer(given)
