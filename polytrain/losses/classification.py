"""Losses over class scores."""

from collections.abc import Sequence

import numpy as np

from polytrain import ops
from polytrain.data.loading.sample_weights import weighed
from polytrain.errors import PolytrainError, require_number
from polytrain.losses.base import Loss, Weights
from polytrain.nn import sizes
from polytrain.ops import Tensor
from polytrain.utils.labels import LAST_AXIS, check_class_axis, check_label_shape, check_labels


class CrossEntropy(Loss):
    """The mean of `-log softmax(scores)[label]` over all labels that are not ignored, as in torch.

    The outputs are logits. The targets are class indices, and have the shape of the outputs without the class
    axis, so the loss serves both images and pixels.

    Args:
        ignore_index: A label that counts neither in the sum nor in the number of labels.
        class_weights: A weight for each class. Each label counts by its class's weight, and the sum is divided
            by the total of those weights.
        label_smoothing: The share of each target that is spread evenly over all classes.
        class_axis: The axis of the outputs that holds the classes. A torch model's pixels need 1.

    Examples:
        >>> logits, labels = np.zeros((3, 2)), np.array([0, 1, 255])
        >>> trainer = Trainer(nn.Identity(), loss=losses.CrossEntropy(ignore_index=255))
        >>> round(trainer.evaluate((logits, labels))["loss"], 4)  # log 2
        0.6931
    """

    def __init__(
        self,
        *,
        ignore_index: int | None = None,
        class_weights: Sequence[float] | None = None,
        label_smoothing: float = 0.0,
        class_axis: int = LAST_AXIS,
    ) -> None:
        self.ignore_index, self.class_axis = ignore_index, class_axis
        self.label_smoothing = require_number("label_smoothing", label_smoothing, below=1)
        self.class_weights = None
        if class_weights is not None:
            self.class_weights = [require_number("Each of class_weights", weight) for weight in class_weights]

    def sums(self, outputs: Tensor, targets: Tensor, sample_weight: Tensor = None) -> dict[str, Tensor]:
        check_label_shape(outputs, targets, self.class_axis, "CrossEntropy")
        scores = ops.moveaxis(outputs, self.class_axis, -1)
        errors = ops.cross_entropy(scores, targets, ignore_index=self.ignore_index)
        if self.class_weights is not None:
            errors = errors * self._label_weights(targets, scores.dtype)
        if self.label_smoothing:
            uniform = self._uniform_loss(scores, targets)
            errors = (1 - self.label_smoothing) * errors + self.label_smoothing * uniform
        return {"": ops.sum(weighed(errors, sample_weight, "CrossEntropy"))}

    def weights(self, targets: Tensor) -> Weights:
        if self.class_weights is not None:
            return ops.sum(self._label_weights(targets, "float64"))
        if self.ignore_index is not None:
            return ops.sum(self._counted(targets))
        return super().weights(targets) if len(targets.shape) == 1 else sizes.count(targets)

    def check(self, outputs: np.ndarray, targets: np.ndarray) -> None:
        if not isinstance(outputs, np.ndarray) or not isinstance(targets, np.ndarray):
            check_label_shape(outputs, targets, self.class_axis, "CrossEntropy")
        check_class_axis(outputs, targets, self.class_axis, "CrossEntropy")
        classes = outputs.shape[self.class_axis]
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise PolytrainError(
                f"There are {len(self.class_weights)} class_weights and {classes} classes. Give one for each."
            )
        check_labels(targets, classes, self.ignore_index, "CrossEntropy")

    def _counted(self, targets: Tensor) -> Tensor:
        return ops.astype(targets, "int64") != self.ignore_index

    def _zero_where_ignored(self, values: Tensor, targets: Tensor) -> Tensor:
        return values if self.ignore_index is None else ops.where(self._counted(targets), values, 0)

    def _label_weights(self, targets: Tensor, dtype: object) -> Tensor:
        table = ops.asarray(self.class_weights, like=targets, dtype=dtype)
        return self._zero_where_ignored(ops.take(table, self._zero_where_ignored(targets, targets)), targets)

    def _uniform_loss(self, scores: Tensor, targets: Tensor) -> Tensor:
        surprise = -ops.log_softmax(scores)
        if self.class_weights is not None:
            surprise = surprise * ops.asarray(self.class_weights, like=scores)
        return self._zero_where_ignored(ops.mean(surprise, -1), targets)
