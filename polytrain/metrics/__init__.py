"""Metrics. Any object that follows `polytrain.protocols.Metric` is one too."""

from polytrain.metrics.coco import COCO
from polytrain.metrics.confusion import ConfusionMatrix, Dice, IoU, Precision, Recall
from polytrain.metrics.figures import Matrix
from polytrain.metrics.means import Accuracy, Mean, TopK

__all__ = [
    "COCO",
    "Accuracy",
    "ConfusionMatrix",
    "Dice",
    "IoU",
    "Matrix",
    "Mean",
    "Precision",
    "Recall",
    "TopK",
]
