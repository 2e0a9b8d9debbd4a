"""The area under the ROC curve."""

import math
from functools import partial

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError
from polytrain.metrics.base import mean_of_seen, weights_like
from polytrain.metrics.classes import as_indices
from polytrain.ops import Tensor
from polytrain.utils.labels import LAST_AXIS, check_labels, same_but_unit_axes

ScoreTables = list[tuple[np.ndarray, ...]]
"""A table of scores, the labels and any sample weights: one for each row, or one for each score. -1 is ignored."""

# Columns are ranked in this many blocks, so that no step holds a second copy of all scores.
_BLOCKS = 32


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
        ours, theirs = (list(getattr(part, "shape", [])) for part in (outputs, targets))
        has_flags = bool(ours and theirs) and same_but_unit_axes(ours[1:], theirs[1:])
        if not has_flags:
            targets = as_indices(outputs, targets, self.class_axis, "AUROC")
        elif ours == theirs and len(ours) > 2 and self.class_axis is LAST_AXIS and ours[-1] > 1:
            raise PolytrainError(
                f"AUROC got scores and labels of shape {tuple(ours)}, which does not tell where the classes are. Give it "
                "class_axis, and for two classes give the scores an axis of length 1."
            )
        parts = [targets] if sample_weight is None else [targets, weights_like(targets, sample_weight, "AUROC")]
        if not has_flags:
            return self._table(outputs), *(ops.reshape(part, [-1]) for part in parts)
        if ours == theirs and len(ours) > 1:
            return tuple(self._table(part) for part in (outputs, *parts))
        return tuple(ops.reshape(part, [-1, 1]) for part in (outputs, *parts))

    def _table(self, x: Tensor) -> Tensor:
        return ops.reshape(ops.moveaxis(x, self.class_axis, -1), [-1, x.shape[self.class_axis]])

    def empty(self) -> ScoreTables:
        return []

    def update(self, state: ScoreTables, reduced: tuple[np.ndarray, ...]) -> ScoreTables:
        scores, labels, *weights = reduced
        check_labels(labels, scores.shape[1] if labels.ndim == 1 else 2, self.ignore_index, "AUROC")
        if state and state[0][0].shape[1] != scores.shape[1]:
            raise PolytrainError(
                f"AUROC took the scores of one batch for {state[0][0].shape[1]} classes, and those of another for "
                f"{scores.shape[1]}. For two classes, give the scores a last axis of length 1."
            )
        is_counted = (labels != self.ignore_index) & (weights[0] != 0 if weights else True)
        rows = is_counted.reshape(len(labels), -1).any(1) if len(labels) else slice(0)
        labels = np.where(is_counted, labels.astype(np.int32 if labels.ndim == 1 else np.int8), -1)
        state.append(tuple(part[rows] for part in (scores, labels, *weights)))
        return state

    def merge(self, a: ScoreTables, b: ScoreTables) -> ScoreTables:
        return a + b

    def compute(self, state: ScoreTables) -> float:
        state = [batch for batch in state if len(batch[0])]
        tables = [batch[0] for batch in state]
        if not tables or any(np.isnan(table).any() for table in tables):
            return math.nan
        has_indices, classes = state[0][1].ndim == 1, tables[0].shape[1]
        is_logit = not all(map(_are_probabilities, tables)) if self.from_logits is None else self.from_logits
        odds = _LogOdds(tables) if has_indices and is_logit else None
        is_weighted, width, areas = any(len(batch) > 2 for batch in state), -(-classes // _BLOCKS), []
        for start in range(0, classes, width):
            block = partial(_columns, slice(start, start + width))
            scores, labels = block(tables), block([batch[1] for batch in state])
            weights = block([_weights_of(*batch) for batch in state]) if is_weighted else None
            for offset, column in enumerate(scores.T):
                label, at = start + offset, 0 if has_indices else offset
                is_positive = labels[:, at] == (label if has_indices else 1)
                counted = (labels[:, at] >= 0) * (1 if weights is None else weights[:, at])
                areas.append(_area(column if odds is None else odds.of(label, column), is_positive, counted))
        return mean_of_seen(np.array(areas))


def _columns(columns: slice, parts: list[np.ndarray]) -> np.ndarray:
    """What has one value for each row becomes one column."""
    return np.concatenate([part[:, columns] if part.ndim > 1 else part[:, None] for part in parts])


def _weights_of(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    return np.broadcast_to(1.0, labels.shape) if weights is None else weights


def _are_probabilities(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.02))


class _LogOdds:
    """Ranks as a softmax would, which rounds all confident scores to 1 and so ties them."""

    def __init__(self, tables: list[np.ndarray]) -> None:
        rows = max(256, sum(map(len, tables)) // _BLOCKS)
        pieces = (table[start : start + rows] for table in tables for start in range(0, len(table), rows))
        summaries = zip(*map(self._summary, pieces), strict=True)
        self._winners, self._largest, self._others, self._log_others = map(np.concatenate, summaries)

    @staticmethod
    def _summary(logits: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each row's best class and its logit, and what the other classes add up to beside it."""
        logits, winners = logits.astype(np.float64), logits.argmax(1)
        logits -= (largest := logits.max(1))[:, None]
        logits[np.arange(len(logits)), winners] = -np.inf
        return winners, largest, np.exp(logits).sum(1), np.logaddexp.reduce(logits, 1)

    def of(self, label: int, logits: np.ndarray) -> np.ndarray:
        logits = logits - self._largest
        rest = np.log1p(np.maximum(self._others - np.exp(logits), 0))
        return logits - np.where(self._winners == label, self._log_others, rest)


def _area(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(ranks, weights * side) for side in (is_positive, ~is_positive))
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs) if pairs else math.nan
