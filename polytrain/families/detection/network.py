"""RetinaNet (Lin et al., 2017)."""

import math
from collections.abc import Sequence

import numpy as np

from polytrain import nn, ops
from polytrain.errors import PolytrainError
from polytrain.families.backbones import ImageNetInput, ResNet
from polytrain.families.detection import anchors
from polytrain.ops import Tensor

_PRIOR = 0.01


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, bias: float | None = 0.0) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias is not None)
    layer.weight.init = nn.init.Uniform(math.sqrt(3 / (inputs * size * size)))
    if layer.bias is not None:
        layer.bias.init = nn.init.Constant(bias)
    return layer


def _doubled(x: Tensor, like: Tensor) -> Tensor:
    rows, height, width, channels = x.shape
    x = ops.broadcast_to(x[:, :, None, :, None], (rows, height, 2, width, 2, channels))
    return ops.reshape(x, (rows, 2 * height, 2 * width, channels))[:, : like.shape[1], : like.shape[2]]


class FeaturePyramid(nn.Module):
    """Levels past the backbone's are strided convolutions of the last."""

    def __init__(self, channels: Sequence[int], width: int, levels: int) -> None:
        self.lateral = nn.ModuleList(_conv(inputs, width, 1) for inputs in channels)
        self.smooth = nn.ModuleList(_conv(width, width, 3) for _ in channels)
        self.extra = nn.ModuleList(_conv(width, width, 3, 2) for _ in range(levels - len(channels)))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        merged = [lateral(x) for lateral, x in zip(self.lateral, features, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + _doubled(merged[level + 1], merged[level])
        levels = [smooth(x) for smooth, x in zip(self.smooth, merged, strict=True)]
        for number, extra in enumerate(self.extra):
            levels.append(extra(ops.relu(levels[-1]) if number else levels[-1]))
        return levels


def _head(width: int, depth: int, groups: int, outputs: int, bias: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(depth):
        norm = [nn.GroupNorm(groups, width)] if groups else []
        layers += [_conv(width, width, 3, bias=None if groups else 0.0), *norm, nn.ReLU()]
    layers.append(_conv(width, outputs, 3, bias=bias))
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            layer.weight.init = nn.init.Normal(0.01)
    return nn.Sequential(*layers)


class RetinaNet(nn.Module):
    """Takes RGB images of `size` with values of 0 to 255, and gives each anchor's `logits` and `offsets`.

    Outside training it adds the `candidates` best of each level, before NMS: `boxes` as corners, `scores` and
    `labels`. One that scores `threshold` or less is zeros with the label -1. There is a level for each of
    `anchor_sizes`, from P3 on.
    """

    def __init__(
        self,
        backbone: ResNet,
        classes: int,
        size: Sequence[int],
        *,
        anchor_sizes: Sequence[int] = (32, 64, 128, 256, 512),
        anchor_ratios: Sequence[float] = (0.5, 1.0, 2.0),
        pyramid_width: int = 256,
        head_depth: int = 4,
        head_groups: int = 0,
        dropout: float = 0.0,
        candidates: int = 1000,
        threshold: float = 0.05,
    ) -> None:
        channels = backbone.channels[1:]
        if not 0 < len(channels) <= len(anchor_sizes):
            raise PolytrainError(
                f"The backbone has {len(channels) + 1} stages, and there are {len(anchor_sizes)} anchor_sizes. RetinaNet "
                "needs two stages or more, and a size for each but the first."
            )
        self.classes, self.size, self.candidates, self.threshold = classes, tuple(size), candidates, threshold
        self.input, self.backbone, self.dropout = ImageNetInput(), backbone, nn.Dropout(dropout)
        self.pyramid = FeaturePyramid(channels, pyramid_width, len(anchor_sizes))
        shape, each_cell = (pyramid_width, head_depth, head_groups), len(anchor_ratios) * len(anchors.SCALES)
        self.classify = _head(*shape, each_cell * classes, math.log(_PRIOR / (1 - _PRIOR)))
        self.locate = _head(*shape, each_cell * 4, 0.0)
        self.anchors: Tensor = nn.Buffer(
            np.concatenate(anchors.level_anchors(size, anchor_sizes, anchor_ratios)), persistent=False
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if tuple(images.shape[1:3]) != self.size:
            raise PolytrainError(
                f"RetinaNet's anchors are for {self.size} pixels. Resize {tuple(images.shape[1:3])} to that."
            )
        rows = images.shape[0]
        levels = [self.dropout(x) for x in self.pyramid(self.backbone(self.input(images))[1:])]
        logits = [ops.reshape(self.classify(x), (rows, -1, self.classes)) for x in levels]
        offsets = ops.concat([ops.reshape(self.locate(x), (rows, -1, 4)) for x in levels], 1)
        outputs = {"logits": ops.concat(logits, 1), "offsets": offsets}
        return outputs if self.training else outputs | self._candidates(logits, offsets)

    def _candidates(self, logits: Sequence[Tensor], offsets: Tensor) -> dict[str, Tensor]:
        values, places, start = [], [], 0
        for level in logits:
            cells = level.shape[1] * self.classes
            best, place = ops.top_k(ops.reshape(level, (level.shape[0], cells)), min(self.candidates, cells))
            values.append(best)
            places.append(place + start)
            start += cells
        place, dtype = ops.concat(places, 1), self.anchors.dtype
        anchor, scores = place // self.classes, ops.sigmoid(ops.astype(ops.concat(values, 1), dtype))
        own = ops.take_along_axis(offsets, ops.stack([anchor] * 4, -1), 1)
        boxes = anchors.decode(ops.astype(own, dtype), ops.take(self.anchors, anchor))
        boxes = ops.minimum(ops.clip(boxes, min=0.0), ops.asarray(self.size[::-1] * 2, like=boxes))
        kept = scores > self.threshold
        return {
            "boxes": ops.where(kept[..., None], boxes, 0.0),
            "scores": ops.where(kept, scores, 0.0),
            "labels": ops.where(kept, place - anchor * self.classes, -1),
        }
