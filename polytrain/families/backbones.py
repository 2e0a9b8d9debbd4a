"""ResNets, with timm's names for their weights."""

from typing import Literal, NamedTuple

import numpy as np

from polytrain import nn, ops
from polytrain.errors import require_choice
from polytrain.nn.module import walk
from polytrain.ops import Tensor

BackboneName = Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnext50_32x4d"]


class _Shape(NamedTuple):
    depths: tuple[int, ...]
    bottleneck: bool = True
    groups: int = 1
    widening: int = 1


_SHAPES = {
    "resnet18": _Shape((2, 2, 2, 2), bottleneck=False),
    "resnet34": _Shape((3, 4, 6, 3), bottleneck=False),
    "resnet50": _Shape((3, 4, 6, 3)),
    "resnet101": _Shape((3, 4, 23, 3)),
    "resnext50_32x4d": _Shape((3, 4, 6, 3), groups=32, widening=2),
}


def hub_name(name: str) -> str:
    return f"timm/{name}.a1_in1k"


def conv(
    inputs: int, outputs: int, size: int, stride: int = 1, dilation: int = 1, groups: int = 1
) -> nn.Conv2d:
    """A convolution that keeps the image's size at stride 1, to stand before a batch norm."""
    layer = nn.Conv2d(inputs, outputs, size, stride, dilation * (size // 2), dilation, groups, bias=False)
    layer.weight.init = nn.init.KaimingNormal()
    return layer


def conv_block(inputs: int, outputs: int, size: int, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, size, dilation=dilation), nn.BatchNorm2d(outputs), nn.ReLU())


class ImageNetInput(nn.Module):
    """Takes RGB values of 0 to 255 to what ImageNet's networks expect, so that images travel as bytes."""

    def __init__(self) -> None:
        self.mean: Tensor = nn.Buffer(np.array([0.485, 0.456, 0.406]) * 255, persistent=False)
        self.scale: Tensor = nn.Buffer(1 / (np.array([0.229, 0.224, 0.225]) * 255), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (ops.astype(x, self.mean.dtype) - self.mean) * self.scale


class _Block(nn.Module):
    def __init__(
        self, shape: _Shape, inputs: int, width: int, stride: int, dilations: tuple[int, int], frozen: bool
    ) -> None:
        self.outputs, self.bottleneck = width * (4 if shape.bottleneck else 1), shape.bottleneck
        inner = width * shape.widening
        self.conv1 = (
            conv(inputs, inner, 1) if shape.bottleneck else conv(inputs, inner, 3, stride, dilations[0])
        )
        self.bn1 = nn.BatchNorm2d(inner, frozen=frozen)
        if shape.bottleneck:
            self.conv2 = conv(inner, inner, 3, stride, dilations[0], shape.groups)
        else:
            self.conv2 = conv(inner, inner, 3, dilation=dilations[1])
        self.bn2 = nn.BatchNorm2d(inner, frozen=frozen)
        if shape.bottleneck:
            self.conv3, self.bn3 = conv(inner, self.outputs, 1), nn.BatchNorm2d(self.outputs, frozen=frozen)
        self.downsample = None
        if stride > 1 or inputs != self.outputs:
            norm = nn.BatchNorm2d(self.outputs, frozen=frozen)
            self.downsample = nn.Sequential(conv(inputs, self.outputs, 1, stride), norm)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(ops.relu(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            y = self.bn3(self.conv3(ops.relu(y)))
        return ops.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet(nn.Module):
    """Gives logits with `classes`, and without it the output of each of its `stages`.

    Past `output_stride`, stages dilate where they would have halved the image. Inputs are normalised already.
    """

    def __init__(
        self,
        name: str = "resnet18",
        classes: int | None = None,
        *,
        width: int = 64,
        stages: int = 4,
        output_stride: int = 32,
        frozen_batch_norm: bool = False,
    ) -> None:
        require_choice("backbone", name, _SHAPES)
        shape = _SHAPES[name]
        self.conv1, self.bn1 = conv(3, width, 7, 2), nn.BatchNorm2d(width, frozen=frozen_batch_norm)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.channels: tuple[int, ...] = ()
        inputs, reached, dilation = width, 4, 1
        for stage, depth in enumerate(shape.depths[:stages]):
            stride, before = 2 if stage else 1, dilation
            if reached * stride > output_stride:
                stride, dilation = 1, dilation * stride
            reached, blocks = reached * stride, []
            for _ in range(depth):
                blocks.append(
                    _Block(shape, inputs, width << stage, stride, (before, dilation), frozen_batch_norm)
                )
                inputs, stride, before = blocks[-1].outputs, 1, dilation
            setattr(self, f"layer{stage + 1}", nn.Sequential(*blocks))
            self.channels += (inputs,)
        self.fc = None if classes is None else nn.Linear(inputs, classes)

    def freeze(self, parts: int) -> None:
        """Keep the first `parts` as they are, batch norm's statistics too. The stem is one part, and each stage one."""
        stages = [[getattr(self, f"layer{stage + 1}")] for stage in range(len(self.channels))]
        for modules in [[self.conv1, self.bn1], *stages][: max(parts, 0)]:
            for part in (part for module in modules for _, part in walk(module)):
                if isinstance(part, nn.Parameter):
                    part.trainable = False
                elif isinstance(part, nn.BatchNorm2d):
                    part.frozen = True

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        # ReLU gives the same after the pooling as before it, on a quarter of the cells.
        x, features = ops.relu(self.maxpool(self.bn1(self.conv1(x)))), []
        for stage in range(len(self.channels)):
            x = getattr(self, f"layer{stage + 1}")(x)
            features.append(x)
        return features if self.fc is None else self.fc(ops.mean(x, (1, 2)))
