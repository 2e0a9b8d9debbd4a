"""Losses of the overlap between softmax scores and masks, taken within each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError, require_number
from polytrain.labels import check_label_shape, check_labels
from polytrain.losses.base import Loss
from polytrain.ops import Tensor

# Keeps the slope of a power below 1 finite at a perfect overlap.
_LEAST_MISS = 1e-7


class Tversky(Loss):
    """The mean over rows and classes of (1 - T) ** gamma, with T = (TP + s) / (TP + alpha FP + beta FN + s).

    `s` is `smooth`. A `gamma` other than 1 gives the focal Tversky loss. `class_weights` weigh the mean over classes,
    and without `background` class 0 is left out of it.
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
        class_axis: int = -1,
    ) -> None:
        self.alpha, self.beta = require_number("alpha", alpha), require_number("beta", beta)
        self.gamma, self.smooth = require_number("gamma", gamma), require_number("smooth", smooth, low=1e-12)
        self.class_weights, self.background = class_weights, background
        self.ignore_index, self.class_axis = ignore_index, class_axis

    def sums(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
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
        return {"": ops.sum(miss * ops.asarray(self._shares(classes), like=miss))}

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
        check_labels(targets, outputs.shape[self.class_axis], self.ignore_index, type(self).__name__)


class Dice(Tversky):
    """1 - (2 TP + s) / (2 TP + FP + FN + s). It takes `Tversky`'s keywords."""

    def __init__(self, *, smooth: float = 1.0, **options: Any) -> None:
        super().__init__(0.5, 0.5, smooth=require_number("smooth", smooth) / 2, **options)


class IoU(Tversky):
    """1 - (TP + s) / (TP + FP + FN + s). It takes `Tversky`'s keywords."""

    def __init__(self, **options: Any) -> None:
        super().__init__(1.0, 1.0, **options)
