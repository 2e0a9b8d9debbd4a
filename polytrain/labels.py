"""Checks of class labels, on the host, where an error can still be put in words."""

from collections.abc import Mapping

import numpy as np

from polytrain.errors import PolytrainError


def find_bad_label(labels: np.ndarray, classes: int, ignore_index: int | None) -> float | None:
    if not labels.size:
        return None
    if labels.dtype.kind == "f" and (fractional := labels != np.floor(labels)).any():
        return labels[fractional][0].item()
    if labels.min() >= 0 and labels.max() < classes:
        return None
    bad = (labels < 0) | (labels >= classes)
    if ignore_index is not None:
        bad &= labels != ignore_index
    return int(labels[bad][0]) if bad.any() else None


def describe_classes(classes: int, ignore_index: int | None) -> str:
    ignored = "" if ignore_index is None else f"; {ignore_index} is ignored"
    return f"{classes} classes (0 to {classes - 1}{ignored})"


def check_labels(labels: np.ndarray, classes: int, ignore_index: int | None, user: str) -> None:
    if (label := find_bad_label(labels, classes, ignore_index)) is not None:
        raise PolytrainError(
            f"The targets hold the label {label}, but there are {describe_classes(classes, ignore_index)}. "
            f"Mend the labels, give the model more outputs, or pass ignore_index={label} to {user}."
        )


def check_label_shape(scores: object, labels: object, class_axis: int, user: str) -> None:
    """Labels have the shape of the scores without their class axis. Works on any framework's tensors."""
    if not hasattr(scores, "shape") or not hasattr(labels, "shape"):
        raise PolytrainError(
            f"{user} takes one tensor of scores and one of labels, but got {type(scores).__name__} and "
            f"{type(labels).__name__}. Choose the parts with polytrain.pick({user}(), output=..., target=...)."
        )
    expected = list(scores.shape)
    del expected[class_axis]
    if list(labels.shape) != expected:
        raise PolytrainError(
            f"{user} got scores of shape {tuple(scores.shape)} and labels of shape {tuple(labels.shape)}, but the "
            f"labels must have the shape {tuple(expected)}. Give class indices, not one-hot rows or a column."
        )


def remapped(labels: np.ndarray, remap: Mapping[int, int]) -> np.ndarray:
    if not remap:
        return labels
    result = labels.astype(np.promote_types(labels.dtype, np.min_scalar_type(max(remap.values()))))
    for old, new in remap.items():
        result[labels == old] = new
    return result
