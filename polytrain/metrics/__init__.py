"""Metrics. Any object that follows `polytrain.protocols.Metric` is one too."""

from polytrain.metrics.confusion import ConfusionMatrix, Dice, IoU, Matrix, Precision, Recall
from polytrain.metrics.means import Accuracy, Mean, TopK

__all__ = ["Accuracy", "ConfusionMatrix", "Dice", "IoU", "Matrix", "Mean", "Precision", "Recall", "TopK"]
