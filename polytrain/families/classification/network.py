"""A backbone with a linear head."""

from polytrain import nn, ops
from polytrain.families.backbones import Backbone, ImageNetInput
from polytrain.ops import Tensor

FEATURES = "_features"
"""The phase in which a `Classifier` gives what its head would take."""


class Classifier(nn.Module):
    """A backbone with global average pooling and a linear head.

    It takes RGB images with values from 0 to 255, and returns a logit for each class.

    Args:
        backbone: The network that extracts features. In a recipe, `self.config.model.build()` makes one.
        classes: The number of classes.
        dropout: The probability with which dropout zeroes a feature before the head.
    """

    def __init__(self, backbone: Backbone, classes: int, dropout: float = 0.0) -> None:
        self.input, self.backbone = ImageNetInput(backbone), backbone
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(backbone.channels[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        features = ops.mean(self.backbone(self.input(images))[-1], (1, 2))
        return features if self.phase == FEATURES else self.head(self.dropout(features))
