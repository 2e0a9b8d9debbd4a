"""Checks of shapes, and of class labels on the host, where an error can still be put in words."""

from collections.abc import Iterable, Mapping

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.utils.tree import Tree, describe


class _Unchosen(int):
    """Equal to its number, and told from the same number that a user gave."""


LAST_AXIS: int = _Unchosen(-1)
"""The default `class_axis`."""


class EarlierScores(np.ndarray):
    """The outputs of another batch than the labels', which tell the number of classes and no other size."""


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
    if classes == 1:
        raise PolytrainError(
            f"The model gives one score, and over one class {user} is the same whatever that is. For yes or no, use "
            "losses.BinaryCrossEntropy or your framework's binary loss. Else give the model a score for each class."
        )
    if (label := find_bad_label(labels, classes, ignore_index)) is not None:
        raise PolytrainError(
            f"The targets hold the label {label}, but there are {describe_classes(classes, ignore_index)}. "
            + _way_out(label, labels, classes, user)
        )


def _way_out(label: float, labels: np.ndarray, classes: int, user: str) -> str:
    """Ignoring a label that is a class would give a wrong score, so that is offered only for one that cannot be."""
    if isinstance(label, float):
        return "Give class indices, which are whole numbers."
    if label == -1 and classes == 2 and not (labels == 0).any():
        return "Give 0 and 1 in place of -1 and 1."
    if 0 < label < 99 or label == classes:
        return "Count the labels from 0, and give the model a score for each class."
    return f"Mend the labels. If {label} is no class, and marks what must not count, give {user} ignore_index={label}."


def same_but_unit_axes(a: Iterable[int | None], b: Iterable[int | None]) -> bool:
    """Whether two shapes are equal, once their axes of size 1 are left out."""
    return [size for size in a if size != 1] == [size for size in b if size != 1]


def check_same_shape(outputs: Tree, targets: Tree, user: str) -> None:
    """For what compares them element by element. Axes of size 1 may differ."""
    _require_tensors(outputs, targets, user)
    if not same_but_unit_axes(outputs.shape, targets.shape):
        raise PolytrainError(
            f"{user} got outputs of shape {tuple(outputs.shape)} and targets of shape {tuple(targets.shape)}. Reshape "
            "the targets to match, as broadcasting would hide a mistake."
        )


def _require_tensors(outputs: Tree, targets: Tree, user: str) -> None:
    if not hasattr(outputs, "shape") or not hasattr(targets, "shape"):
        raise PolytrainError(
            f"{user} takes one tensor of outputs and one of targets, but got {describe(outputs)} and "
            f"{describe(targets)}. Choose the parts with polytrain.pick(..., output=..., target=...)."
        )


def fitting_axes(scores: Tree, labels: Tree) -> list[int]:
    """The axes of the scores that could hold the classes."""
    shape, cells = list(scores.shape), list(labels.shape)[1:]
    return [axis for axis in range(1, len(shape)) if shape[1:axis] + shape[axis + 1 :] == cells]


def check_class_axis(scores: Tree, labels: Tree, class_axis: int, user: str) -> None:
    """Refuse scores that have their classes on another axis. The numbers of rows are not compared."""
    if isinstance(scores, EarlierScores) or (len(scores.shape) == 2 and class_axis in (1, -1)):
        return
    shape, fitting = list(scores.shape), fitting_axes(scores, labels)
    if fitting and class_axis % len(shape) not in fitting:
        raise PolytrainError(
            f"{user} looks for classes on axis {class_axis} of scores of shape {tuple(shape)}, but labels of shape "
            f"{tuple(labels.shape)} put them on axis {fitting[0]}. Give {user} class_axis={fitting[0]}."
        )


def check_label_shape(scores: Tree, labels: Tree, class_axis: int, user: str) -> None:
    """Labels have the shape of the scores without their class axis. Works on any framework's tensors."""
    _require_tensors(scores, labels, user)
    expected = list(scores.shape)
    if not -len(expected) <= class_axis < len(expected):
        raise PolytrainError(
            f"{user} has class_axis={class_axis}, which scores of shape {tuple(expected)} lack."
        )
    check_class_axis(scores, labels, class_axis, user)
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
