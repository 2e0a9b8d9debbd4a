"""What all metrics over classes share: the shapes that they take, and one score a row as two classes."""

from typing import NamedTuple

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError, warn
from polytrain.metrics.base import weights_like
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils.labels import LAST_AXIS, check_label_shape, same_but_unit_axes
from polytrain.utils.tree import Tree

_THRESHOLDS = {"logits": 0.0, "probabilities": 0.5}


class _WithWeights(NamedTuple):
    reduced: Tree
    weights: Tensor


class OverClasses:
    """Its state is an array of counts that add up.

    Single scores are logits or probabilities, which only all of them together tell. So for those, a dict has the counts
    of both readings, and `compute` chooses.
    """

    higher_is_better = True

    def __init__(
        self, *, ignore_index: int | None = None, class_axis: int = LAST_AXIS, from_logits: bool | None = None
    ) -> None:
        self.ignore_index, self.class_axis, self.from_logits = ignore_index, class_axis, from_logits

    def empty(self) -> np.ndarray:
        raise NotImplementedError

    def _reduce(self, outputs: Tensor, targets: Tensor, class_axis: int) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _update(self, state: np.ndarray, reduced: Tree, weights: np.ndarray | None) -> np.ndarray:
        """There is one weight for each label, or none at all."""
        raise NotImplementedError

    def _compute(self, state: np.ndarray) -> Tree:
        raise NotImplementedError

    def reduce(self, outputs: Tensor, targets: Tensor, sample_weight: Tensor = None) -> Tree:
        name = type(self).__name__
        scores, labels = (list(getattr(part, "shape", ())) for part in (outputs, targets))
        if scores and _is_binary(scores, labels, self.class_axis):
            reduced: Tree = self._reduce_binary(sizes.with_unit_axes(outputs, labels), targets)
        else:
            indices = as_indices(outputs, targets, self.class_axis, name)
            reduced = self._reduce(outputs, indices, self.class_axis)
        return (
            reduced
            if sample_weight is None
            else _WithWeights(reduced, weights_like(targets, sample_weight, name))
        )

    def _reduce_binary(self, scores: Tensor, labels: Tensor) -> dict[str, Tree]:
        if self.ignore_index in (0, 1):
            raise PolytrainError(
                f"{type(self).__name__} ignores the label {self.ignore_index}, and so would score only one of two "
                "classes. Leave ignore_index out."
            )
        scores, counts = ops.astype(scores, "float64"), ops.astype(labels, "int64")
        axes = {1, self.class_axis % len(labels.shape)} if len(labels.shape) > 2 else ()
        return {
            **{
                reading: self._reduce(ops.stack([ops.zeros_like(scores) + at, scores], -1), labels, -1)
                for reading, at in _THRESHOLDS.items()
            },
            "unbounded": ops.any((scores < 0) | (scores > 1)),
            "not one-hot": [ops.any(ops.sum(counts, axis) != 1) for axis in axes if labels.shape[axis] != 1],
        }

    def update(self, state: Tree, reduced: Tree) -> Tree:
        reduced, weights = reduced if isinstance(reduced, _WithWeights) else (reduced, None)
        if not isinstance(reduced, dict):
            return self._update(state, reduced, weights)
        if not all(reduced["not one-hot"]):
            raise PolytrainError(f"{type(self).__name__} got one-hot labels. Give class indices.")
        both = {reading: self._update(self.empty(), reduced[reading], weights) for reading in _THRESHOLDS}
        return self.merge(state, both | {"unbounded": int(reduced["unbounded"])})

    def merge(self, a: Tree, b: Tree) -> Tree:
        if isinstance(a, dict) and isinstance(b, dict):
            return {key: a[key] + b[key] for key in a}
        # Beside a dict, any other state is still empty.
        return a if isinstance(a, dict) else b if isinstance(b, dict) else a + b

    def compute(self, state: Tree) -> Tree:
        if not isinstance(state, dict):
            return self._compute(state)
        name = type(self).__name__
        if self.from_logits is None and not state["unbounded"]:
            warn(
                f"The model's single scores all lie between 0 and 1, so {name} takes them for probabilities and splits "
                f"them at 0.5. Say what they are with {name}(from_logits=False), or True."
            )
        is_logit = state["unbounded"] if self.from_logits is None else self.from_logits
        return self._compute(state["logits" if is_logit else "probabilities"])


def as_indices(scores: Tensor, labels: Tensor, class_axis: int, user: str) -> Tensor:
    """The labels in the shape of the scores without their class axis, which they may have with a size of 1."""
    shapes = [list(getattr(part, "shape", ())) for part in (scores, labels)]
    if len(shapes[0]) == len(shapes[1]) > 1 and shapes[1][class_axis] == 1:
        labels = ops.squeeze(labels, class_axis)
    check_label_shape(scores, labels, class_axis, user)
    return labels


def _is_binary(scores: list[int], labels: list[int], class_axis: int) -> bool:
    """Whether there is one score for each label. A table of several columns holds classes, with one-hot labels."""
    if len(scores) == 2 and scores[1] != 1 and class_axis != 0:
        return False
    return scores[:1] == labels[:1] and same_but_unit_axes(scores[1:], labels[1:])
