"""Metrics whose state is a total and a count."""

import math
from collections.abc import Callable

import numpy as np

from polytrain import ops
from polytrain.errors import require_count
from polytrain.labels import check_label_shape, check_labels
from polytrain.ops import Tensor
from polytrain.tree import Tree, count_rows

Total = tuple[float, int]


class _Ratio:
    def empty(self) -> Total:
        return 0, 0

    def merge(self, a: Total, b: Total) -> Total:
        return a[0] + b[0], a[1] + b[1]

    def compute(self, state: Total) -> float:
        return state[0] / state[1] if state[1] else math.nan


class Mean(_Ratio):
    """The mean of `function(outputs, targets)`, which gives values for each row, or their mean as a scalar."""

    def __init__(self, function: Callable[[Tree, Tree], Tensor]) -> None:
        self.function = function

    def reduce(self, outputs: Tree, targets: Tree) -> tuple[Tensor, int]:
        values = ops.astype(self.function(outputs, targets), "float64")
        if not len(values.shape):
            return values * count_rows(targets), count_rows(targets)
        return ops.sum(values), math.prod(values.shape)

    def update(self, state: Total, reduced: tuple[np.ndarray, int]) -> Total:
        return self.merge(state, (float(reduced[0]), int(reduced[1])))


class TopK(_Ratio):
    """The share of labels that are among the `k` highest scores. Of equal scores, the first class ranks higher."""

    def __init__(self, k: int, *, ignore_index: int | None = None, class_axis: int = -1) -> None:
        self.k, self.ignore_index, self.class_axis = require_count("k", k), ignore_index, class_axis

    def reduce(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, int]:
        check_label_shape(outputs, targets, self.class_axis, type(self).__name__)
        scores, labels = ops.moveaxis(outputs, self.class_axis, -1), ops.astype(targets, "int64")
        classes = scores.shape[-1]
        if self.k == 1:
            return ops.argmax(scores) == labels, targets, classes
        column = ops.expand_dims(ops.clip(labels, 0, classes - 1), -1)
        own = ops.take_along_axis(scores, column)
        comes_first = ops.asarray(list(range(classes)), like=labels) < column
        ahead = ops.sum((scores > own) | ((scores == own) & comes_first), -1)
        is_number = ops.squeeze(own == own, -1)
        return (ahead < self.k) & is_number, targets, classes

    def update(self, state: Total, reduced: tuple[np.ndarray, np.ndarray, int]) -> Total:
        hits, labels, classes = reduced
        check_labels(labels, int(classes), self.ignore_index, type(self).__name__)
        if self.ignore_index is not None:
            hits = hits[labels != self.ignore_index]
        return self.merge(state, (int(np.count_nonzero(hits)), hits.size))


class Accuracy(TopK):
    """The share of labels that have the highest score."""

    def __init__(self, *, ignore_index: int | None = None, class_axis: int = -1) -> None:
        super().__init__(1, ignore_index=ignore_index, class_axis=class_axis)
