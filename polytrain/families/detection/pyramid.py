"""What both detectors share: the feature pyramid (Lin et al., 2017), and their best detections."""

import math
from collections.abc import Callable, Sequence

from polytrain import nn, ops
from polytrain.ops import Tensor

FIRST_LOGIT = math.log(0.01 / 0.99)
"""Every class starts out unlikely, as most places hold no object."""


def conv(inputs: int, outputs: int, size: int, stride: int = 1, bias: float | None = 0.0) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias is not None)
    layer.weight.init = nn.init.Uniform(math.sqrt(3 / (inputs * size * size)))
    if layer.bias is not None:
        layer.bias.init = nn.init.Constant(bias)
    return layer


def _doubled(x: Tensor, like: Tensor) -> Tensor:
    rows, height, width, channels = x.shape
    x = ops.broadcast_to(x[:, :, None, :, None], (rows, height, 2, width, 2, channels))
    x = ops.reshape(x, (rows, 2 * height, 2 * width, channels))[:, : like.shape[1], : like.shape[2]]
    # A ResNet rounds an odd side up as it halves it, and a ConvNeXt rounds it down.
    lacking = [(0, like.shape[axis] - x.shape[axis]) for axis in (1, 2)]
    return ops.pad(x, [(0, 0), *lacking, (0, 0)]) if any(after for _, after in lacking) else x


class FeaturePyramid(nn.Module):
    """Levels past the backbone's are strided convolutions of the last. Stages past the levels only add their context."""

    def __init__(self, channels: Sequence[int], width: int, levels: int) -> None:
        self.lateral = nn.ModuleList(conv(inputs, width, 1) for inputs in channels)
        self.smooth = nn.ModuleList(conv(width, width, 3) for _ in channels[:levels])
        self.extra = nn.ModuleList(conv(width, width, 3, 2) for _ in range(levels - len(channels)))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        merged = [lateral(x) for lateral, x in zip(self.lateral, features, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + _doubled(merged[level + 1], merged[level])
        levels = [smooth(x) for smooth, x in zip(self.smooth, merged, strict=False)]
        for number, extra in enumerate(self.extra):
            levels.append(extra(ops.relu(levels[-1]) if number else levels[-1]))
        return levels


def kept_candidates(
    scores: Tensor,
    index: Tensor,
    classes: int,
    boxes_at: Callable[[Tensor], Tensor],
    size: Sequence[int],
    threshold: float,
) -> dict[str, Tensor]:
    """The best detections in a static shape, before non-maximum suppression.

    `index` counts over places and classes, and `boxes_at` gives the corners at some places: cells or anchors.
    """
    # LiteRT divides no int64.
    place = ops.astype(ops.astype(index, "int32") // classes, "int64")
    boxes = boxes_at(place)
    boxes = ops.minimum(ops.clip(boxes, min=0.0), ops.asarray(list(size)[::-1] * 2, like=boxes))
    kept = scores > threshold
    return {
        "boxes": ops.where(kept[..., None], boxes, 0.0),
        "scores": ops.where(kept, scores, 0.0),
        "labels": ops.where(kept, index - place * classes, -1),
    }
