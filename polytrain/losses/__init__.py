"""The built-in losses, and the base class for your own.

A plain function `loss(outputs, targets)` that returns a scalar, or a dict of scalars, is a loss too.
"""

from polytrain.losses.base import Loss
from polytrain.losses.classification import CrossEntropy
from polytrain.losses.combined import Sum
from polytrain.losses.elementwise import L1, MSE, BinaryCrossEntropy
from polytrain.losses.functions import Separable
from polytrain.losses.model_loss import OwnLoss
from polytrain.losses.overlap import Dice, IoU, Tversky

__all__ = [
    "L1",
    "MSE",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Dice",
    "IoU",
    "Loss",
    "OwnLoss",
    "Separable",
    "Sum",
    "Tversky",
]
