"""The metric of images that have any number of classes."""

from typing import Any

import numpy as np

from polytrain import metrics
from polytrain.families.common.predicting import sigmoid
from polytrain.metrics.confusion import class_scores, mean_of_seen
from polytrain.metrics.ranking import Batches


class TagScores(metrics.AveragePrecision):
    """Beside `map`, the `f1` over all flags, its mean over the classes, and the share of images that are all right."""

    def __init__(self, classes: list[str], threshold: float) -> None:
        super().__init__(classes)
        self.threshold = threshold

    def compute(self, state: Batches) -> dict[str, Any]:
        empty = np.zeros((0, len(self.classes)))
        logits, flags = (np.concatenate([empty, *(own[at] for own in state)]) for at in range(2))
        found, flags = sigmoid(logits) > self.threshold, flags > 0
        margins = np.stack([own.sum(0) for own in (found & flags, flags, found)])
        each = class_scores(margins)
        return super().compute(state) | {
            "micro_f1": float(class_scores(margins.sum(1, keepdims=True))["dice"][0]),
            "macro_f1": mean_of_seen(each["dice"]),
            "exact_match": float((found == flags).all(1).mean()) if len(flags) else np.nan,
            **{
                kind: dict(zip(self.classes, each[kind].tolist(), strict=True))
                for kind in ("precision", "recall")
            },
        }
