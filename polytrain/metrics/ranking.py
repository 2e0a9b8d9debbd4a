"""Metrics of how well scores rank samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polytrain.errors import PolytrainError
from polytrain.metrics.confusion import mean_of_seen

Batches = list[tuple[np.ndarray, np.ndarray]]


class AveragePrecision:
    """For a score and a flag for each class: `map`, and `ap/CLASS`, which is NaN for a class that never occurs."""

    def __init__(self, classes: int | Sequence[str]) -> None:
        self.classes = [str(name) for name in (range(classes) if isinstance(classes, int) else classes)]

    def empty(self) -> Batches:
        return []

    def update(self, state: Batches, reduced: tuple[np.ndarray, np.ndarray]) -> Batches:
        scores, flags = reduced
        if scores.shape != flags.shape or scores.shape[1:] != (len(self.classes),):
            raise PolytrainError(
                f"AveragePrecision got scores of shape {scores.shape} and targets of shape {flags.shape}. Give a score "
                f"and a 0 or 1 for each of its {len(self.classes)} classes."
            )
        state.append((scores, flags > 0))
        return state

    def merge(self, a: Batches, b: Batches) -> Batches:
        return a + b

    def compute(self, state: Batches) -> dict[str, Any]:
        each = np.full(len(self.classes), np.nan)
        if state:
            from sklearn.metrics import average_precision_score

            scores, flags = map(np.concatenate, zip(*state, strict=True))
            for label in np.flatnonzero(flags.any(0) & np.isfinite(scores).all(0)):
                each[label] = average_precision_score(flags[:, label], scores[:, label])
        return {"map": mean_of_seen(each), "ap": dict(zip(self.classes, each.tolist(), strict=True))}
