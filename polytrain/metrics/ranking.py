"""Metrics of how well scores rank samples."""

from collections.abc import Sequence

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.metrics.base import mean_of_seen
from polytrain.utils.tree import Tree

RankedBatches = list[tuple[np.ndarray, np.ndarray, np.ndarray]]
"""Scores, flags and their weights."""


class AveragePrecision:
    """The average precision of multi-label classification, as scikit-learn computes it.

    The outputs hold a score for each class, and the targets a 0 or 1 for each. The metric gives each class's
    average precision as `ap/CLASS`, and their mean as `map`. A class that never occurs scores NaN, and is left
    out of the mean.

    Args:
        classes: The number of classes, or their names in the order of the scores.
        ignore_index: A value in the targets that marks a flag which is not known, and is not counted.
    """

    higher_is_better = True

    def __init__(self, classes: int | Sequence[str], *, ignore_index: int | None = None) -> None:
        self.ignore_index = ignore_index
        self.classes = [str(name) for name in (range(classes) if isinstance(classes, int) else classes)]

    def empty(self) -> RankedBatches:
        return []

    def reduce(self, outputs: Tree, targets: Tree, sample_weight: Tree = None) -> tuple[Tree, ...]:
        return (outputs, targets) if sample_weight is None else (outputs, targets, sample_weight)

    def update(self, state: RankedBatches, reduced: tuple[np.ndarray, ...]) -> RankedBatches:
        scores, flags, *given = reduced
        rows, counted = len(flags), flags != self.ignore_index
        if len(self.classes) <= 2 and scores.size == flags.size and (scores.ndim == 1 or 1 in scores.shape[1:]):
            # One score for each flag ranks the second of two classes, and backwards the first.
            scores, flags = scores.reshape(-1, 1), flags.reshape(-1, 1) > 0
            if len(self.classes) == 2:
                scores, flags = np.hstack([-scores, scores]), np.hstack([~flags, flags])
        if scores.shape != flags.shape or scores.shape[1:] != (len(self.classes),):
            raise PolytrainError(
                f"AveragePrecision got scores of shape {scores.shape} and targets of shape {flags.shape}. Give a score "
                f"and a 0 or 1 for each of its {len(self.classes)} classes."
            )
        if given and np.size(given[0]) not in (rows, len(flags)):
            raise PolytrainError("AveragePrecision ranks whole samples. Give one sample weight for each row.")
        weights = np.repeat(given[0], len(flags) // given[0].size) if given else np.ones(len(flags))
        state.append((scores, flags > 0, weights[:, None] * counted.reshape(len(flags), -1)))
        return state

    def merge(self, a: RankedBatches, b: RankedBatches) -> RankedBatches:
        return a + b

    def compute(self, state: RankedBatches) -> dict[str, Tree]:
        by_class = np.full(len(self.classes), np.nan)
        if state:
            scores, flags, weights = map(np.concatenate, zip(*state, strict=True))
            weights = np.broadcast_to(weights, flags.shape)
            for label in np.flatnonzero((flags & (weights > 0)).any(0) & np.isfinite(scores).all(0)):
                by_class[label] = _average_precision(scores[:, label], flags[:, label], weights[:, label])
        return {"map": mean_of_seen(by_class), "ap": dict(zip(self.classes, by_class.tolist(), strict=True))}


def _average_precision(scores: np.ndarray, flags: np.ndarray, weights: np.ndarray) -> float:
    """The mean, over the positives, of the precision among all that score as high."""
    kept = weights > 0
    ranks = np.unique(scores[kept], return_inverse=True)[1]
    hits, found = (np.bincount(ranks, part[kept])[::-1].cumsum()[::-1] for part in (weights * flags, weights))
    return float(-np.sum(np.diff(hits / hits[0], append=0) * (hits / found)))
