"""A detector without anchors: each cell predicts its classes and its distances to a box's sides (Tian et al., 2019)."""

import math
from collections.abc import Sequence

import numpy as np

from polytrain import nn, ops
from polytrain.errors import PolytrainError
from polytrain.families.backbones import Backbone, ImageNetInput
from polytrain.families.detection.pyramid import FIRST_LOGIT, FeaturePyramid, conv, kept_candidates
from polytrain.ops import Tensor

_FIRST_DISTANCE, _LARGEST_LOG_DISTANCE = 1.5, 6.0


class AnchorFreeDetector(nn.Module):
    """A detector without anchors, whose scores reflect how well each box fits.

    It takes RGB images of any size with values from 0 to 255, and returns a dict with each cell's class `logits`, its
    predicted `corners`, and in `cells` its centre and stride. Outside training, the dict also holds the best detections
    before non-maximum suppression: their `boxes` as corners, their `scores` and their `labels`.

    Args:
        backbone: The network that extracts features. In a recipe, `self.config.model.build()` makes one.
        classes: The number of classes, without a background.
        strides: The stride of each level of the feature pyramid. Each is twice the one before, and the first is that of
            a stage of the backbone.
        pyramid_width: The number of channels in the feature pyramid and in the head.
        head_depth: The number of hidden convolutions in the head, which all levels share.
        dropout: The probability with which dropout zeroes a value before the head.
        candidates: The number of best detections that are returned.
        threshold: A detection that scores this or less is returned as zeros, with the label -1.
    """

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        *,
        strides: Sequence[int] = (8, 16, 32),
        pyramid_width: int = 64,
        head_depth: int = 1,
        dropout: float = 0.0,
        candidates: int = 1000,
        threshold: float = 0.05,
    ) -> None:
        stages = [4 << stage for stage in range(len(backbone.channels))]
        if strides[0] not in stages or list(strides) != [strides[0] << level for level in range(len(strides))]:
            raise PolytrainError(
                f"model.strides is {list(strides)}. Start it with one of {stages}, and double it from level to level."
            )
        self.classes, self.strides, self.first = classes, tuple(strides), stages.index(strides[0])
        self.candidates, self.threshold, channels = candidates, threshold, backbone.channels[self.first :]
        self.input, self.backbone, self.dropout = ImageNetInput(backbone), backbone, nn.Dropout(dropout)
        # Layer norm sees one cell, so a whole image is treated as the crops of training were.
        self.norms = nn.ModuleList(map(nn.LayerNorm, channels))
        self.pyramid = FeaturePyramid(channels, pyramid_width, len(strides))
        layers = _activation(pyramid_width)
        for _ in range(head_depth):
            layers += [conv(pyramid_width, pyramid_width, 3), *_activation(pyramid_width)]
        self.head = nn.Sequential(*layers)
        self.classify = _output(pyramid_width, classes, FIRST_LOGIT)
        self.locate = _output(pyramid_width, 4, math.log(_FIRST_DISTANCE))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = self.input(images)
        features = [norm(stage) for norm, stage in zip(self.norms, self.backbone(x)[self.first :], strict=True)]
        levels = [self.head(self.dropout(level)) for level in self.pyramid(features)]
        grids = [_cells(level.shape[1:3], stride) for level, stride in zip(levels, self.strides, strict=True)]
        cells = ops.asarray(np.concatenate(grids), like=x)
        flat = [ops.reshape(level, (-1, level.shape[1] * level.shape[2], level.shape[3])) for level in levels]
        hidden = ops.concat(flat, 1)
        logits, logs = (ops.astype(layer(hidden), x.dtype) for layer in (self.classify, self.locate))
        distances = ops.exp(ops.clip(logs, max=_LARGEST_LOG_DISTANCE)) * cells[:, 2:]
        corners = ops.concat([cells[:, :2] - distances[..., :2], cells[:, :2] + distances[..., 2:]], -1)
        outputs = {"logits": logits, "corners": corners, "cells": ops.zeros_like(logs[..., :3]) + cells}
        return outputs if self.training else outputs | self._candidates(logits, corners, images.shape[1:3])

    def _candidates(self, logits: Tensor, corners: Tensor, size: Sequence[int]) -> dict[str, Tensor]:
        count = logits.shape[1] * self.classes
        best, index = ops.top_k(ops.reshape(logits, (-1, count)), min(self.candidates, count))

        def boxes_at(cell: Tensor) -> Tensor:
            return ops.take_along_axis(corners, ops.stack([cell] * 4, -1), 1)

        return kept_candidates(ops.sigmoid(best), index, self.classes, boxes_at, size, self.threshold)


def _activation(width: int) -> list[nn.Module]:
    return [nn.LayerNorm(width), nn.ReLU()]


def _output(inputs: int, outputs: int, bias: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    assert layer.bias is not None
    layer.weight.init, layer.bias.init = nn.init.Normal(0.01), nn.init.Constant(bias)
    return layer


def _cells(sides: Sequence[int], stride: int) -> np.ndarray:
    """For each cell of a level, the x and y of its centre, and the stride."""
    y, x = (np.indices(tuple(sides)).reshape(2, -1) + 0.5) * stride
    return np.stack([x, y, np.full_like(x, stride)], 1)
