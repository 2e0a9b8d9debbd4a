"""The perplexity of a language model."""

import numpy as np

from polytrain import ops
from polytrain.metrics.base import Ratio, weights_like
from polytrain.ops import Tensor
from polytrain.utils.labels import check_label_shape, check_labels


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
