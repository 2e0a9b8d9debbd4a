"""A backbone with a linear head."""

from polytrain import nn, ops
from polytrain.families.backbones import ImageNetInput, ResNet
from polytrain.ops import Tensor


class Classifier(nn.Module):
    """Takes RGB images with values of 0 to 255, and gives logits."""

    def __init__(self, backbone: ResNet, classes: int, dropout: float = 0.0) -> None:
        self.input, self.backbone = ImageNetInput(), backbone
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(backbone.channels[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.dropout(ops.mean(self.backbone(self.input(images))[-1], (1, 2))))
