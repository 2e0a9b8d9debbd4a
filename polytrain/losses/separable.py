"""A user's word that a loss couples no rows."""

from collections.abc import Callable
from typing import Any

from polytrain.errors import PolytrainError
from polytrain.losses.base import Weights
from polytrain.utils import tree
from polytrain.utils.tree import Tree


class Separable:
    """Says that a function of `(outputs, targets)`, or a `step`, gives a mean of values that each come from one row.

    It is then called on each micro-batch of each replica, and not once on the whole batch. That saves a forward pass,
    and the memory of the whole batch's outputs. For a function of `(model, batch)`, use `OwnLoss`.

    Args:
        function: The loss, or the step.
        mean_over: For a loss, a function of the targets that counts what it is a mean over. By default that is the
            rows.

    Examples:
        >>> def known_pixels(outputs, targets):
        ...     return ops.sum(ops.abs(outputs - targets["depth"]) * targets["known"]) / ops.sum(targets["known"])
        >>> loss = losses.Separable(known_pixels, mean_over=lambda targets: ops.sum(targets["known"]))
    """

    def __init__(
        self, function: Callable[..., Any], *, mean_over: Callable[[Tree], Weights] | None = None
    ) -> None:
        if not callable(function) or not (mean_over is None or callable(mean_over)):
            raise PolytrainError(f"Separable takes functions, but got {function!r} and {mean_over!r}.")
        self.function, self.mean_over = function, mean_over

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def stated_weights(counted: Any) -> Weights:
    """What a `mean_over` gave, checked."""
    if isinstance(counted, dict):
        return dict(counted)
    if len(getattr(counted, "shape", () if isinstance(counted, (int, float)) else "?")):
        raise PolytrainError(f"mean_over gave {tree.describe(counted)}. Return one number, such as mask.sum().")
    return counted
