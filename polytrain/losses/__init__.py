"""Losses. A function of outputs and targets that returns a mean over rows is a loss too."""

from polytrain.losses.base import Loss
from polytrain.losses.classification import CrossEntropy
from polytrain.losses.elementwise import L1, MSE, BinaryCrossEntropy

__all__ = ["L1", "MSE", "BinaryCrossEntropy", "CrossEntropy", "Loss"]
