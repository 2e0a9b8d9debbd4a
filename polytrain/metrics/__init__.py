"""The built-in metrics. Any object that follows `polytrain.protocols.Metric` is a metric too.

The metrics over classes take a score for each class as outputs, and class indices as targets. They also take a
single score for each label, which stands for two classes.
"""

from polytrain.metrics.auroc import AUROC
from polytrain.metrics.coco import COCO
from polytrain.metrics.confusion import F1, ConfusionMatrix, Dice, IoU, Precision, Recall, SampleOverlap
from polytrain.metrics.figures import Curves, Matrix
from polytrain.metrics.means import Accuracy, Mean, Perplexity, TopK
from polytrain.metrics.ranking import AveragePrecision
from polytrain.metrics.regression import MAE, R2, RMSE

__all__ = [
    "AUROC",
    "COCO",
    "F1",
    "MAE",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "ConfusionMatrix",
    "Curves",
    "Dice",
    "IoU",
    "Matrix",
    "Mean",
    "Perplexity",
    "Precision",
    "Recall",
    "SampleOverlap",
    "TopK",
]
