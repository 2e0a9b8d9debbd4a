"""Metrics. Any object that follows `polytrain.protocols.Metric` is one too."""

from polytrain.metrics.coco import COCO
from polytrain.metrics.confusion import ConfusionMatrix, Dice, IoU, Precision, Recall, SampleOverlap
from polytrain.metrics.figures import Matrix
from polytrain.metrics.means import Accuracy, Mean, TopK
from polytrain.metrics.ranking import AveragePrecision

__all__ = [
    "COCO",
    "Accuracy",
    "AveragePrecision",
    "ConfusionMatrix",
    "Dice",
    "IoU",
    "Matrix",
    "Mean",
    "Precision",
    "Recall",
    "SampleOverlap",
    "TopK",
]
