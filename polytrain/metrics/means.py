"""Metrics whose state is a total and a count."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError, require_count
from polytrain.metrics.base import Ratio, weights_like
from polytrain.metrics.classes import OverClasses
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils.labels import LAST_AXIS, check_label_shape, check_labels
from polytrain.utils.tree import Tree


class Mean(Ratio):
    """The mean of a function of the outputs and targets, over all samples.

    Args:
        function: Takes `(outputs, targets)` as tensors. It returns one or more values for each row, or their
            mean as a scalar.
        higher_is_better: Tells the hooks that watch the metric which way is better, where its name does not.

    Examples:
        >>> error = metrics.Mean(lambda outputs, targets: ops.abs(outputs - targets))
        >>> trainer = Trainer(nn.Identity(), metrics={"mae": error})
        >>> trainer.evaluate((np.array([[1.0], [4.0]]), np.array([[2.0], [1.0]])))
        {'mae': 2.0}
    """

    def __init__(
        self, function: Callable[[Tree, Tree], Tensor], *, higher_is_better: bool | None = None
    ) -> None:
        self.function = function
        if higher_is_better is not None:
            self.higher_is_better = higher_is_better

    def reduce(self, outputs: Tree, targets: Tree, sample_weight: Tensor = None) -> tuple[Tensor, ...]:
        total, count = self._total(outputs, targets, sample_weight)
        if _would_broadcast(outputs, targets):
            # The function may reshape them itself, so shapes do not tell. Broadcasting pairs each output with every
            # target, and so the order of the targets stops to matter.
            with suppress(Exception):
                fitted = sizes.with_unit_axes(targets, list(outputs.shape))
                others = (_rolled(targets), fitted, _rolled(fitted))
                return total, count, *(self._total(outputs, other, sample_weight)[0] for other in others)
        return total, count

    def _total(self, outputs: Tree, targets: Tree, sample_weight: Tensor) -> tuple[Tensor, Tensor]:
        values = ops.astype(self.function(outputs, targets), "float64")
        if sample_weight is not None:
            if not len(values.shape):
                raise PolytrainError(
                    "The data has sample weights, and the function of a Mean gives a scalar, which cannot be weighed. "
                    "Return a value for each row."
                )
            weights = weights_like(values, sample_weight, "Mean")
            return ops.sum(values * weights), ops.sum(weights)
        if not len(values.shape):
            return values * sizes.factor(rows := sizes.rows(targets), values), rows
        return ops.sum(values), sizes.count(values)

    def update(self, state: np.ndarray, reduced: Tree) -> np.ndarray:
        total, count, *others = map(float, reduced)
        ignores_order = others and math.isclose(total, others[0], rel_tol=1e-5)
        if ignores_order and not math.isclose(*others[1:], rel_tol=1e-4):
            raise PolytrainError(
                "The function of a Mean pairs each output with every row's target, as shapes such as (N, 1) and (N,) "
                "broadcast. Give the targets the shape of the outputs."
            )
        return state + np.array([total, count])


def _would_broadcast(outputs: Tree, targets: Tree) -> bool:
    shapes = (getattr(part, "shape", ()) for part in (outputs, targets))
    # A size that is not known while tracing is taken to be more than 1.
    ours, theirs = ([2 if size is None else size for size in shape] for shape in shapes)
    return len(ours) != len(theirs) and math.prod(ours) == math.prod(theirs) > 1 and ours[0] == theirs[0] > 1


def _rolled(x: Tensor) -> Tensor:
    return ops.concat([x[1:], x[:1]])


class TopK(OverClasses):
    """The share of labels whose class is among the `k` highest scores. Of equal scores, the first class ranks
    higher.

    Args:
        k: How many of the highest scores count as a hit.
        ignore_index: A label that is not counted.
        class_axis: The axis of the outputs that holds the classes. A torch model's pixels need 1.
        from_logits: Where the model gives a single score for two classes, whether that is a logit or a
            probability. By default it is a logit, unless all scores lie between 0 and 1.
    """

    def __init__(
        self,
        k: int,
        *,
        ignore_index: int | None = None,
        class_axis: int = LAST_AXIS,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(ignore_index=ignore_index, class_axis=class_axis, from_logits=from_logits)
        self.k = require_count("k", k)

    def empty(self) -> np.ndarray:
        return np.zeros(2)

    def _reduce(self, outputs: Tensor, targets: Tensor, class_axis: int) -> tuple[Tensor, Tensor, int]:
        scores, labels = ops.moveaxis(outputs, class_axis, -1), ops.astype(targets, "int64")
        classes = scores.shape[-1]
        if self.k == 1:
            return ops.argmax(scores) == labels, targets, classes
        column = ops.expand_dims(ops.clip(labels, 0, classes - 1), -1)
        true = ops.take_along_axis(scores, column)
        comes_first = ops.asarray(list(range(classes)), like=labels) < column
        ahead = ops.sum((scores > true) | ((scores == true) & comes_first), -1)
        is_number = ops.squeeze(true == true, -1)
        return (ahead < self.k) & is_number, targets, classes

    def _update(self, state: np.ndarray, reduced: Tree, weights: np.ndarray | None) -> np.ndarray:
        hits, labels, classes = reduced
        check_labels(labels, int(classes), self.ignore_index, type(self).__name__)
        counted = np.ones(labels.shape, bool) if self.ignore_index is None else labels != self.ignore_index
        weights = counted if weights is None else weights.reshape(labels.shape) * counted
        return state + np.array([(weights * hits).sum(), weights.sum()])

    def _compute(self, state: np.ndarray) -> float:
        return float(state[0] / state[1]) if state[1] else math.nan


class Accuracy(TopK):
    """The share of labels whose class has the highest score.

    Args:
        ignore_index: A label that is not counted.
        class_axis: The axis of the outputs that holds the classes. A torch model's pixels need 1.
        from_logits: Where the model gives a single score for two classes, whether that is a logit or a
            probability. By default it is a logit, unless all scores lie between 0 and 1.

    Examples:
        >>> scores, labels = np.array([[2.0, 1.0], [0.0, 3.0]]), np.array([0, 0])
        >>> Trainer(nn.Identity(), metrics={"accuracy": metrics.Accuracy()}).evaluate((scores, labels))
        {'accuracy': 0.5}
    """

    def __init__(
        self, *, ignore_index: int | None = None, class_axis: int = LAST_AXIS, from_logits: bool | None = None
    ) -> None:
        super().__init__(1, ignore_index=ignore_index, class_axis=class_axis, from_logits=from_logits)


class Perplexity(Ratio):
    """The exponential of the mean cross-entropy over all labelled tokens.

    The outputs are logits, and each is scored against the label at its own position.

    Args:
        ignore_index: The label of tokens that are not counted, such as padding.
        class_axis: The axis of the outputs that holds the vocabulary.

    Examples:
        >>> trainer = Trainer(nn.Identity(), metrics={"perplexity": metrics.Perplexity()})
        >>> found = trainer.evaluate((np.zeros((1, 3, 50)), np.array([[7, 8, -100]])))
        >>> round(found["perplexity"])
        50
    """

    higher_is_better = False

    def __init__(self, *, ignore_index: int | None = -100, class_axis: int = -1) -> None:
        self.ignore_index, self.class_axis = ignore_index, class_axis

    def reduce(self, outputs: Tensor, targets: Tensor, sample_weight: Tensor = None) -> tuple[Tensor, ...]:
        check_label_shape(outputs, targets, self.class_axis, "Perplexity")
        logits = ops.moveaxis(outputs, self.class_axis, -1)
        classes = logits.shape[-1]
        # A bad label is reported on the host, where that can be put in words.
        labels = ops.reshape(ops.clip(ops.astype(targets, "int64"), 0, classes - 1), [-1])
        surprise = ops.cross_entropy(ops.reshape(logits, [-1, classes]), labels)
        return surprise, targets, weights_like(targets, sample_weight, "Perplexity"), classes

    def update(self, state: np.ndarray, reduced: tuple[np.ndarray, ...]) -> np.ndarray:
        surprise, labels, weights = (part.ravel() for part in reduced[:3])
        check_labels(labels, int(reduced[3]), self.ignore_index, "Perplexity")
        counted = (labels != self.ignore_index) & (weights > 0)
        return state + np.array([np.sum(weights[counted] * surprise[counted]), weights[counted].sum()])

    def compute(self, state: np.ndarray) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().compute(state)))
