"""RetinaNet (Lin et al., 2017)."""

from collections.abc import Sequence

from polytrain import nn, ops
from polytrain.errors import PolytrainError
from polytrain.families.backbones import Backbone, ImageNetInput
from polytrain.families.detection import anchors
from polytrain.families.detection.pyramid import FIRST_LOGIT, FeaturePyramid, conv, kept_candidates
from polytrain.ops import Tensor


def _head(width: int, depth: int, groups: int, outputs: int, bias: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(depth):
        norm = [nn.GroupNorm(groups, width)] if groups else []
        layers += [conv(width, width, 3, bias=None if groups else 0.0), *norm, nn.ReLU()]
    layers.append(conv(width, outputs, 3, bias=bias))
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            layer.weight.init = nn.init.Normal(0.01)
    return nn.Sequential(*layers)


class RetinaNet(nn.Module):
    """RetinaNet (Lin et al., 2017), a detector that scores and moves a fixed set of anchors.

    It takes RGB images with values from 0 to 255, and returns a dict with each anchor's class `logits` and box
    `offsets`. Outside training, the dict also holds the best detections before non-maximum suppression: their
    `boxes` as corners, their `scores` and their `labels`.

    Args:
        backbone: The network that extracts features, with two stages or more. In a recipe,
            `self.config.model.build()` makes one.
        classes: The number of classes, without a background.
        size: The height and width that all images must have.
        anchor_sizes: The side of the smallest anchor at each level of the feature pyramid, from P3 on. There
            must be at least one for each stage of the backbone but the first.
        anchor_ratios: The anchors' ratios of height to width.
        pyramid_width: The number of channels in the feature pyramid and in both heads.
        head_depth: The number of hidden convolutions in each head.
        head_groups: The number of groups in the heads' group norm. With 0, the heads have no norm.
        dropout: The probability with which dropout zeroes a value before the heads.
        candidates: The number of best detections that each level returns.
        threshold: A detection that scores this or less is returned as zeros, with the label -1.
    """

    def __init__(
        self,
        backbone: Backbone,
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
        self.input, self.backbone, self.dropout = ImageNetInput(backbone), backbone, nn.Dropout(dropout)
        self.pyramid = FeaturePyramid(channels, pyramid_width, len(anchor_sizes))
        shape, each_cell = (pyramid_width, head_depth, head_groups), len(anchor_ratios) * len(anchors.SCALES)
        self.classify = _head(*shape, each_cell * classes, FIRST_LOGIT)
        self.locate = _head(*shape, each_cell * 4, 0.0)
        self.anchors: Tensor = nn.Buffer(
            anchors.make_anchors(size, anchor_sizes, anchor_ratios), persistent=False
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
        values, indices, start = [], [], 0
        for level in logits:
            cells = level.shape[1] * self.classes
            best, index = ops.top_k(ops.reshape(level, (level.shape[0], cells)), min(self.candidates, cells))
            values.append(best)
            indices.append(index + start)
            start += cells
        index, dtype = ops.concat(indices, 1), self.anchors.dtype
        scores = ops.sigmoid(ops.astype(ops.concat(values, 1), dtype))

        def boxes_at(anchor: Tensor) -> Tensor:
            chosen = ops.take_along_axis(offsets, ops.stack([anchor] * 4, -1), 1)
            return anchors.decode(ops.astype(chosen, dtype), ops.take(self.anchors, anchor))

        return kept_candidates(scores, index, self.classes, boxes_at, self.size, self.threshold)
