"""A framework's own optimizer and LR scheduler."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from polytrain.errors import PolytrainError
from polytrain.native.models import type_name
from polytrain.optim.base import Optimizer
from polytrain.utils.durations import Duration
from polytrain_keras import models as keras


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
