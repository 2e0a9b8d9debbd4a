"""The built-in losses, and the base class for your own.

A plain function `loss(outputs, targets)` that returns a mean over rows, or a dict of such means, is a loss too.
"""

from polytrain.losses.base import Loss
from polytrain.losses.classification import CrossEntropy
from polytrain.losses.combined import Sum
from polytrain.losses.elementwise import L1, MSE, BinaryCrossEntropy
from polytrain.losses.overlap import Dice, IoU, Tversky
from polytrain.losses.own import OwnLoss

__all__ = [
    "L1",
    "MSE",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Dice",
    "IoU",
    "Loss",
    "OwnLoss",
    "Sum",
    "Tversky",
]
