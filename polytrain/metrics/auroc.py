"""The area under the ROC curve."""

import math
from typing import Any

import numpy as np

from polytrain import ops
from polytrain.data.loading.sample_weights import weighed
from polytrain.errors import PolytrainError
from polytrain.metrics.confusion import mean_of_seen
from polytrain.ops import Tensor
from polytrain.utils.labels import LAST_AXIS, check_label_shape, check_labels

Batches = list[tuple[np.ndarray, np.ndarray, np.ndarray]]
"""A table of scores, and the labels and their weights: one for each row, or one for each score."""


class AUROC:
    """The area under the ROC curve: the chance that a positive scores higher than a negative, with ties as a half.

    It is exact, as it keeps every score, and equals scikit-learn's `roc_auc_score`. The shapes tell the task:

    - One score for each label of 0 or 1 is a choice between two classes.
    - A score for each class, with class indices as targets, gives the mean over classes of each against the rest.
    - A score and a 0 or 1 for each class gives the mean over classes, each scored alone.

    A class that has no positives or no negatives is left out of the mean.

    Args:
        ignore_index: A label that is not counted.
        class_axis: The axis of the outputs that holds the classes.
        from_logits: With class indices as targets, whether the scores go through a softmax before they are ranked.
            By default they do, unless all lie between 0 and 1 and each row adds up to 1.

    Examples:
        >>> trainer = Trainer(nn.Identity(), metrics={"auroc": metrics.AUROC()})
        >>> trainer.evaluate((np.array([0.1, 0.4, 0.35, 0.8]), np.array([0, 0, 1, 1])))
        {'auroc': 0.75}
    """

    higher_is_better = True

    def __init__(
        self, *, ignore_index: int | None = None, class_axis: int = LAST_AXIS, from_logits: bool | None = None
    ) -> None:
        self.ignore_index, self.class_axis, self.from_logits = ignore_index, class_axis, from_logits

    def reduce(self, outputs: Tensor, targets: Tensor, sample_weight: Tensor = None) -> tuple[Tensor, ...]:
        ours, theirs = (list(getattr(own, "shape", [])) for own in (outputs, targets))
        has_flags = bool(ours and theirs) and [n for n in ours[1:] if n != 1] == [
            n for n in theirs[1:] if n != 1
        ]
        if not has_flags:
            if len(theirs) == len(ours) > 1 and theirs[self.class_axis] == 1:
                targets = ops.squeeze(targets, self.class_axis)
            check_label_shape(outputs, targets, self.class_axis, "AUROC")
        elif ours == theirs and len(ours) > 2 and self.class_axis is LAST_AXIS and ours[-1] > 1:
            raise PolytrainError(
                f"AUROC got scores and labels of shape {tuple(ours)}, which does not tell where the classes are. Give it "
                "class_axis, and for two classes give the scores an axis of length 1."
            )
        weights = weighed(ops.ones_like(ops.astype(targets, "float64")), sample_weight, "AUROC")
        if not has_flags:
            return self._table(outputs), ops.reshape(targets, [-1]), ops.reshape(weights, [-1])
        if ours == theirs and len(ours) > 1:
            return self._table(outputs), self._table(targets), self._table(weights)
        return tuple(ops.reshape(own, [-1, 1]) for own in (outputs, targets, weights))

    def _table(self, x: Tensor) -> Tensor:
        return ops.reshape(ops.moveaxis(x, self.class_axis, -1), [-1, x.shape[self.class_axis]])

    def empty(self) -> Batches:
        return []

    def update(self, state: Batches, reduced: tuple[np.ndarray, ...]) -> Batches:
        scores, labels, weights = reduced
        check_labels(labels, scores.shape[1] if labels.ndim == 1 else 2, self.ignore_index, "AUROC")
        if state and state[0][0].shape[1] != scores.shape[1]:
            raise PolytrainError(
                f"AUROC took the scores of one batch for {state[0][0].shape[1]} classes, and those of another for "
                f"{scores.shape[1]}. For two classes, give the scores a last axis of length 1."
            )
        weights = weights * (labels != self.ignore_index)
        counted = weights.reshape(len(weights), -1).any(1)
        state.append((scores[counted], labels[counted], weights[counted]))
        return state

    def merge(self, a: Batches, b: Batches) -> Batches:
        return a + b

    def compute(self, state: Batches) -> float:
        if not state:
            return math.nan
        scores, labels, weights = map(np.concatenate, zip(*state, strict=True))
        if not len(scores) or np.isnan(scores).any():
            return math.nan
        each: Any = zip(scores.T, labels.T == 1, weights.T, strict=True)
        if labels.ndim == 1:
            is_logit = not _are_probabilities(scores) if self.from_logits is None else self.from_logits
            columns = (_log_odds(scores) if is_logit else scores).T
            each = ((column, labels == label, weights) for label, column in enumerate(columns))
        return mean_of_seen(np.array([_area(*own) for own in each]))


def _are_probabilities(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.02))


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Ranks as a softmax would, which rounds all confident scores to 1 and so ties them."""
    from scipy.special import logsumexp

    logits = logits.astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    is_top = np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
    shares = np.exp(logits)
    others = np.where(is_top, 0, shares)
    rest = np.log1p(np.maximum(others.sum(1, keepdims=True) - others, 0))
    return logits - np.where(is_top, logsumexp(np.where(is_top, -np.inf, logits), 1, keepdims=True), rest)


def _area(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(ranks, weights * own) for own in (is_positive, ~is_positive))
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs) if pairs else math.nan
