"""Tells from the names of a loss's arguments whether it takes the targets first, as Keras's losses do."""

import inspect
from collections.abc import Callable
from typing import Any

_TARGETS = {"y_true", "target", "targets", "label", "labels", "gt"}
_OUTPUTS = {"y_pred", "y_hat", "output", "outputs", "logits", "pred", "preds", "prediction", "predictions"}


def takes_targets_first(function: Callable[..., Any]) -> bool | None:
    """None where the names do not tell."""
    first, second, *_ = [*_positional_names(function), "", ""]
    if first in _OUTPUTS or second in _TARGETS:
        return False
    return True if first in _TARGETS or (first == "y" and second in _OUTPUTS) else None


def _positional_names(function: Any) -> list[str]:
    # A module's own __call__ takes anything.
    inner = getattr(function, "call", None) or getattr(function, "forward", None) or function
    try:
        parameters = inspect.signature(inner).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
