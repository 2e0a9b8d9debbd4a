"""Losses. A function of outputs and targets that returns a mean over rows is a loss too."""

from polytrain.losses.base import Loss
from polytrain.losses.classification import CrossEntropy
from polytrain.losses.combined import Sum
from polytrain.losses.elementwise import L1, MSE, BinaryCrossEntropy
from polytrain.losses.overlap import Dice, IoU, Tversky

__all__ = ["L1", "MSE", "BinaryCrossEntropy", "CrossEntropy", "Dice", "IoU", "Loss", "Sum", "Tversky"]
