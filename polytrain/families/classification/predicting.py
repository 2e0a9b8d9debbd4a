"""From an image of any size to its one or several classes, and the scores of several."""

from collections.abc import Mapping

import numpy as np

from polytrain import metrics
from polytrain.export.pipeline import GraphValue
from polytrain.families.classification.config import CENTRE_SHARE, ClassificationConfig
from polytrain.families.common.end_to_end import ExportResults, ImagePipeline
from polytrain.families.common.predicting import ClassPredictor, Mistake, sigmoid
from polytrain.families.common.results import Prediction
from polytrain.metrics.base import mean_of_seen
from polytrain.metrics.confusion import class_scores
from polytrain.metrics.ranking import RankedBatches
from polytrain.utils.tree import Tree


class ClassificationPredictor(ClassPredictor):
    config: ClassificationConfig

    def top_classes(self, logits: np.ndarray) -> Prediction:
        if not self.config.data.multi_label:
            return super().top_classes(logits)
        return self.ranked(sigmoid(logits), (sigmoid(logits) > self.config.eval.threshold).sum())

    def mistake(self, targets: Tree, outputs: Tree) -> Mistake:
        if not self.config.data.multi_label:
            return super().mistake(targets, outputs)
        wrong = np.setxor1d(self.top_classes(outputs).labels, np.flatnonzero(targets))
        return Mistake(float(np.abs(outputs[wrong]).sum()), f"{len(wrong)} wrong")

    def preprocessing(self) -> dict[str, object]:
        several = {"output": "logits for sigmoid", "threshold": self.config.eval.threshold}
        after = several if self.config.data.multi_label else {"output": "logits for softmax"}
        return super().preprocessing() | {"postprocessing": after}

    def pipeline(self) -> ImagePipeline:
        return _ClassPipeline(self.config, self.data.bands)


class _ClassPipeline(ImagePipeline):
    config: ClassificationConfig

    def prepared(self, image: GraphValue) -> GraphValue:
        (height, width), size = image.sides(), self.config.data.size
        if self.config.data.stretch:
            return self.framed(image, [height.like(size)] * 2, [size] * 2)
        factor = height.like(round(size / CENTRE_SHARE)) / height.minimum(width)
        resized = [(side * factor).round().maximum(1) for side in (height, width)]
        return self.framed(image, resized, [size] * 2, [((side - size) / 2).apply("floor") for side in resized])

    def after(self, outputs: Mapping[str, GraphValue], image: GraphValue) -> dict[str, GraphValue]:
        logits = outputs["output"].take(0)
        if self.config.data.multi_label:
            return {"probabilities": logits.apply("sigmoid")}
        return {"probabilities": logits.apply("softmax"), "label": logits.apply("argmax", dtype="int64")}

    def differ(self, found: ExportResults, expected: Prediction) -> str | None:
        gap = np.abs(found["probabilities"] - expected.probabilities).max()
        return None if gap <= 0.03 else f"its probabilities differ from the run's by up to {gap:.2f}"


class TagScores(metrics.AveragePrecision):
    """Beside `map`, the `f1` over all flags, its mean over the classes, and the share of images that are all right."""

    def __init__(self, classes: list[str], threshold: float) -> None:
        super().__init__(classes)
        self.threshold = threshold

    def compute(self, state: RankedBatches) -> dict[str, object]:
        empty = np.zeros((0, len(self.classes)))
        logits, flags = (np.concatenate([empty, *(batch[at] for batch in state)]) for at in range(2))
        found, flags = sigmoid(logits) > self.threshold, flags > 0
        margins = np.stack([cells.sum(0) for cells in (found & flags, flags, found)])
        by_class = class_scores(margins)
        return super().compute(state) | {
            "micro_f1": float(class_scores(margins.sum(1, keepdims=True))["dice"][0]),
            "macro_f1": mean_of_seen(by_class["dice"]),
            "exact_match": float((found == flags).all(1).mean()) if len(flags) else np.nan,
            "precision": dict(zip(self.classes, by_class["precision"].tolist(), strict=True)),
            "recall": dict(zip(self.classes, by_class["recall"].tolist(), strict=True)),
        }
