"""Losses of the overlap between softmax scores and masks, taken within each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polytrain import ops
from polytrain.data.loading.sample_weights import weighed
from polytrain.errors import PolytrainError, require_number
from polytrain.losses.base import Loss
from polytrain.ops import Tensor
from polytrain.utils.labels import LAST_AXIS, check_class_axis, check_label_shape, check_labels

# Keeps the slope of a power below 1 finite at a perfect overlap.
_LEAST_MISS = 1e-7


class Tversky(Loss):
    """An overlap loss for masks, which can weigh false positives and false negatives differently.

    The outputs are logits, and the targets are masks of class indices. For each sample and class, the softmax
    probabilities give soft counts of true positives (TP), false positives (FP) and false negatives (FN), and `T
    = (TP + smooth) / (TP + alpha × FP + beta × FN + smooth)`. The loss is the mean of `(1 - T) ** gamma` over
    samples and classes.

    Args:
        alpha: The weight of false positives.
        beta: The weight of false negatives.
        gamma: The exponent. Any but 1 gives the focal Tversky loss.
        smooth: A number that keeps `T` defined for a class that is in neither mask.
        class_weights: A weight for each class in the mean over classes.
        background: Whether class 0 counts in that mean.
        ignore_index: The label of pixels that are not counted.
        class_axis: The axis of the outputs that holds the classes. A torch model's pixels need 1.
    """

    def __init__(
        self,
        alpha: float = 0.3,
        beta: float = 0.7,
        *,
        gamma: float = 1.0,
        smooth: float = 1.0,
        class_weights: Sequence[float] | None = None,
        background: bool = True,
        ignore_index: int | None = None,
        class_axis: int = LAST_AXIS,
    ) -> None:
        self.alpha, self.beta = require_number("alpha", alpha), require_number("beta", beta)
        self.gamma, self.smooth = require_number("gamma", gamma), require_number("smooth", smooth, low=1e-12)
        self.class_weights, self.background = class_weights, background
        self.ignore_index, self.class_axis = ignore_index, class_axis

    def sums(self, outputs: Tensor, targets: Tensor, sample_weight: Tensor = None) -> dict[str, Tensor]:
        check_label_shape(outputs, targets, self.class_axis, type(self).__name__)
        rows, classes = outputs.shape[0], outputs.shape[self.class_axis]
        # With the classes before the cells, every operation runs along long rows of memory.
        chances = ops.softmax(ops.reshape(ops.moveaxis(outputs, self.class_axis, 1), (rows, classes, -1)), 1)
        labels = ops.astype(ops.reshape(targets, (rows, 1, -1)), "int32")
        is_true = labels == ops.asarray([[label] for label in range(classes)], like=labels)
        if self.ignore_index is not None:
            is_counted = labels != self.ignore_index
            chances, is_true = ops.where(is_counted, chances, 0.0), is_true & is_counted
        truth = ops.astype(is_true, chances.dtype)
        hits = ops.sum(chances * truth, -1)
        errors = self.alpha * (ops.sum(chances, -1) - hits) + self.beta * (ops.sum(truth, -1) - hits)
        miss = errors / (hits + errors + self.smooth)
        if self.gamma != 1:
            miss = ops.clip(miss, min=_LEAST_MISS) ** self.gamma
        miss = miss * ops.asarray(self._shares(classes), like=miss)
        if sample_weight is not None:
            miss = weighed(ops.sum(miss, -1), sample_weight, type(self).__name__)
        return {"": ops.sum(miss)}

    def _shares(self, classes: int) -> list[float]:
        weights = list(self.class_weights or [1.0] * classes)
        weights[0] *= self.background
        if len(weights) != classes or not sum(weights):
            raise PolytrainError(
                f"{type(self).__name__} has the class weights {weights} for {classes} classes. Give one for each, and "
                "not all of them 0."
            )
        return [weight / sum(weights) for weight in weights]

    def check(self, outputs: np.ndarray, targets: np.ndarray) -> None:
        check_class_axis(outputs, targets, self.class_axis, type(self).__name__)
        check_labels(targets, outputs.shape[self.class_axis], self.ignore_index, type(self).__name__)


class Dice(Tversky):
    """The soft Dice loss: `1 - (2 TP + smooth) / (2 TP + FP + FN + smooth)`, averaged over samples and classes.

    Args:
        smooth: A number that keeps the ratio defined for a class that is in neither mask.
        **options: The other keywords of `Tversky`, which also explains the counts.
    """

    def __init__(self, *, smooth: float = 1.0, **options: Any) -> None:
        super().__init__(0.5, 0.5, smooth=require_number("smooth", smooth) / 2, **options)


class IoU(Tversky):
    """The soft Jaccard loss: `1 - (TP + smooth) / (TP + FP + FN + smooth)`, averaged over samples and classes.

    Args:
        **options: The keywords of `Tversky`, which also explains the counts.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(1.0, 1.0, **options)
