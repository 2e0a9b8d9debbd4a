"""The backbones of the image recipes: ResNets, ConvNeXts, and any model of timm."""

from typing import Any, NamedTuple

import numpy as np

from polytrain import backends, nn, ops
from polytrain.errors import PolytrainError, require_choice
from polytrain.families import convnext
from polytrain.nn import fusion
from polytrain.nn.module import walk
from polytrain.nn.translated import Translated
from polytrain.ops import Tensor

TIMM = "timm/"


class _ResNetShape(NamedTuple):
    depths: tuple[int, ...]
    bottleneck: bool = True
    groups: int = 1
    widening: int = 1


_SHAPES = {
    "resnet18": _ResNetShape((2, 2, 2, 2), bottleneck=False),
    "resnet34": _ResNetShape((3, 4, 6, 3), bottleneck=False),
    "resnet50": _ResNetShape((3, 4, 6, 3)),
    "resnet101": _ResNetShape((3, 4, 23, 3)),
    "resnext50_32x4d": _ResNetShape((3, 4, 6, 3), groups=32, widening=2),
}


def checked_name(name: str) -> str:
    if name not in (known := [*_SHAPES, *convnext.SHAPES]) and not name.startswith(TIMM):
        raise ValueError(f"choose from {', '.join(known)}, or write timm/NAME for a model of timm")
    return name


def hub_name(name: str) -> str:
    return f"timm/{name}.{convnext.SHAPES[name].weights if name in convnext.SHAPES else 'a1_in1k'}"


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
    """Takes RGB values of 0 to 255 to what a backbone expects, so that images travel as bytes."""

    def __init__(self, backbone: object = None) -> None:
        mean, std = getattr(backbone, "normalisation", ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
        if bands := getattr(backbone, "bands", None):  # they were standardised as they were read
            mean, std = [0.0] * bands, [1 / 255] * bands
        self.mean: Tensor = nn.Buffer(np.array(mean) * 255, persistent=False)
        self.scale: Tensor = nn.Buffer(1 / (np.array(std) * 255), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (ops.astype(x, self.mean.dtype) - self.mean) * self.scale


def for_bands(kernel: np.ndarray, bands: int) -> np.ndarray:
    """A stem that was trained on RGB, for other bands. It answers a grey picture as it did."""
    if bands < 3:
        return kernel.sum(1, keepdims=True).repeat(bands, 1) / bands
    colours = np.arange(bands) % 3
    return kernel[:, colours] / np.bincount(colours)[colours, None, None].astype(kernel.dtype)


class _Block(nn.Module):
    def __init__(
        self,
        shape: _ResNetShape,
        inputs: int,
        width: int,
        stride: int,
        dilations: tuple[int, int],
        frozen: bool,
    ) -> None:
        self.outputs, self.bottleneck = width * (4 if shape.bottleneck else 1), shape.bottleneck
        inner = width * shape.widening
        self.conv1 = conv(inputs, inner, *((1,) if shape.bottleneck else (3, stride, dilations[0])))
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
        y, last, norm = fusion.product(self.conv1, x, norm=self.bn1, activation="relu"), self.conv2, self.bn2
        if self.bottleneck:
            y, last, norm = fusion.product(last, y, norm=norm, activation="relu"), self.conv3, self.bn3
        residual = x if self.downsample is None else self.downsample(x)
        return fusion.product(last, y, norm=norm, residual=residual, activation="relu")


class ResNet(nn.Module):
    """Gives logits with `classes`, and without it the output of each of its `stages`.

    Past `output_stride`, stages dilate where they would have halved the image. Inputs are normalised already.
    """

    stem_kernel = "conv1.weight"

    def __init__(
        self,
        name: str = "resnet18",
        classes: int | None = None,
        *,
        width: int = 64,
        stages: int = 4,
        output_stride: int = 32,
        frozen_batch_norm: bool = False,
        bands: int | None = None,
    ) -> None:
        require_choice("backbone", name, _SHAPES)
        shape, self.bands = _SHAPES[name], bands
        self.conv1, self.bn1 = conv(bands or 3, width, 7, 2), nn.BatchNorm2d(width, frozen=frozen_batch_norm)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.channels: tuple[int, ...] = ()
        inputs, reached, dilation = width, 4, 1
        for stage, depth in enumerate(shape.depths[:stages]):
            stride, before = 2 if stage else 1, dilation
            if reached * stride > output_stride:
                stride, dilation = 1, dilation * stride
            reached, blocks = reached * stride, []
            for _ in range(depth):
                dilations = before, dilation
                blocks.append(_Block(shape, inputs, width << stage, stride, dilations, frozen_batch_norm))
                inputs, stride, before = blocks[-1].outputs, 1, dilation
            setattr(self, f"layer{stage + 1}", nn.Sequential(*blocks))
            self.channels += (inputs,)
        self.fc = None if classes is None else nn.Linear(inputs, classes)

    def stage_patterns(self) -> list[str]:
        """For the names of each stage's weights."""
        return [f"layer{stage + 1}.*" for stage in range(len(self.channels))]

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
        x, features = ops.relu(self.maxpool(fusion.product(self.conv1, x, norm=self.bn1))), []
        for stage in range(len(self.channels)):
            x = getattr(self, f"layer{stage + 1}")(x)
            features.append(x)
        return features if self.fc is None else self.fc(ops.mean(x, (1, 2)))


class TimmBackbone(Translated):
    """A model of timm, which gives its features as `ResNet` does. With `stages=None` it gives its pooled features."""

    def __init__(
        self,
        name: str,
        seed: int,
        stages: int | None,
        side: int | None,
        *,
        output_stride: int,
        frozen_batch_norm: bool,
        bands: int | None,
    ) -> None:
        self.bands, self._frozen_batch_norm = bands, frozen_batch_norm
        self._options = name.removeprefix(TIMM), seed, stages, output_stride, side
        self.freeze(0)

    def _features(self, weights: bool | str) -> Any:
        for name in backends.installed():
            features = backends.adapters()[name].timm_backbone(*self._options, weights, self.bands or 3)
            if features is not None:
                return features
        raise PolytrainError(
            'A backbone of timm needs torch too. Run `pip install ".[timm]"` in polytrain\'s folder.'
        )

    def freeze(self, parts: int) -> None:
        """As `ResNet.freeze`."""
        (features := self._features(False)).freeze(max(parts, 0), self._frozen_batch_norm)
        vars(self).update(vars(nn.from_torch(features)))
        self.channels, self.normalisation = features.channels, (features.mean, features.std)

    def pretrained(self, source: bool | str) -> dict[str, np.ndarray]:
        """timm reads them itself, as it may rename and resize them."""
        if isinstance(source, str) and not source.endswith(".safetensors"):
            raise PolytrainError(
                f"{source} is no safetensors file. Give one, or name the weights in model.backbone."
            )
        return self._features(source).arrays()


Backbone = ResNet | convnext.ConvNeXt | TimmBackbone
