"""Tells from the names of a loss's arguments whether it takes the targets first, as Keras's losses do."""

import inspect
import re
from collections.abc import Callable
from typing import Any

_TARGETS = {"true", "truth", "groundtruth", "gt", "target", "label", "actual", "expected", "observed"}
_OUTPUTS = {"pred", "predict", "predicted", "prediction", "hat", "out", "output", "logit", "estimate"}
# These say too little, unless both arguments have one and the model is Keras's.
_SHORT_TARGETS, _SHORT_OUTPUTS = {"y", "t"}, {"p", "o", "z", "prob", "score", "input"}


def takes_targets_first(function: Callable[..., Any], on_keras: bool = False) -> bool | None:
    """None where the names do not tell."""
    names = _positional_names(function)
    if len(names) < 2:
        return None
    first, second = (re.sub(r"^y_?(?=.)|s$|_", "", name.lower()) for name in names[:2])
    if first in _OUTPUTS or second in _TARGETS:
        return False
    if first in _TARGETS or (first == "y" and second in _OUTPUTS):
        return True
    if on_keras and first in _SHORT_TARGETS and second in _SHORT_OUTPUTS | _OUTPUTS:
        return True
    return False if first in _SHORT_OUTPUTS and second in _SHORT_TARGETS else None


def _positional_names(function: Any) -> list[str]:
    # A module's own __call__ takes anything.
    inner = getattr(function, "call", None) or getattr(function, "forward", None) or function
    try:
        parameters = inspect.signature(inner).parameters.values()
    except (TypeError, ValueError):
        return []
    return [own.name for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
