"""What the rest of a Trainer tells about a model's scores: where their classes are, and whether they are logits."""

import copy
from collections.abc import Mapping
from typing import Any

from polytrain.errors import PolytrainError
from polytrain.metrics.classes import OverClasses
from polytrain.native.calling import is_transformer
from polytrain.native.loss_weights import reachable
from polytrain.native.models import NativeModel, entries_of
from polytrain.utils import tree
from polytrain.utils.labels import LAST_AXIS, fitting_axes
from polytrain.utils.tree import Tree
from polytrain_keras.models import KerasModel

_TAKES_LOGITS = {
    "BinaryCrossEntropy": True,
    "BCEWithLogitsLoss": True,
    "binary_cross_entropy_with_logits": True,
    "BCELoss": False,
    "binary_cross_entropy": False,
    "binary_crossentropy": False,
    "BinaryCrossentropy": False,
    "BinaryFocalCrossentropy": False,
}


def reading_as(loss: Any, metrics: Any) -> Any:
    """A metric that is not told what a single score is takes it as a binary cross-entropy does."""
    function = getattr(loss, "function", loss)
    name = getattr(function, "__name__", type(function).__name__)
    is_known = name in _TAKES_LOGITS and function.__module__.startswith(("polytrain.", "torch.", "keras."))
    if not is_known or not isinstance(metrics, Mapping):
        return metrics

    def told(metric: Any) -> Any:
        if isinstance(metric, OverClasses) and metric.from_logits is None:
            metric = copy.copy(metric)
            metric.from_logits = getattr(function, "from_logits", _TAKES_LOGITS[name])
        return metric

    return {key: told(metric) for key, metric in metrics.items()}


def require_clear_class_axis(
    model: Any, loss: Any, metrics: Mapping[str, Any], outputs: Tree, targets: Tree
) -> None:
    """On the first batch. If that shows where the classes are, a later one whose shape fits two ways is no guess."""
    users = [
        *(held.value for held in reachable(loss)),
        *(getattr(each, "_user", each) for each in metrics.values()),
    ]
    user = next((each for each in users if getattr(each, "class_axis", None) is LAST_AXIS), None)
    arrays = [
        [leaf for leaf in tree.leaves(part) if getattr(leaf, "ndim", 0) > 1] for part in (outputs, targets)
    ]
    for scores in arrays[0] if user is not None else ():
        is_open = any({1, scores.ndim - 1} <= set(fitting_axes(scores, labels)) for labels in arrays[1])
        if scores.ndim > 2 and scores.shape[1] > 1 and is_open and not _is_channels_last(model, scores.ndim):
            raise PolytrainError(
                f"The classes could be on the second or the last axis of scores whose rows have the shape "
                f"{scores.shape[1:]}. Give {type(user).__name__} class_axis=1 for torch's order, or class_axis=-1."
            )


def _is_channels_last(model: Any, rank: int) -> bool:
    """By the rule of the library that made its layers."""
    if isinstance(model, KerasModel):
        return all(
            getattr(layer, "data_format", None) != "channels_first" for layer in model.root._flatten_layers()
        )
    if isinstance(model, NativeModel):
        return rank == 3 and is_transformer(model.root)
    return bool(entries_of(model))
