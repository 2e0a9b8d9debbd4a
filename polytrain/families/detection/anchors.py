"""Anchors, their matching with boxes, and the offsets between the two. Boxes are corners, in pixels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polytrain import ops
from polytrain.ops import Tensor

BACKGROUND, IGNORED = -1, -2
SCALES = (1, 2 ** (1 / 3), 2 ** (2 / 3))

_LARGEST_LOG_SCALE = math.log(1000 / 16)
# Boxes are matched in groups, so that memory does not grow with their number.
_MOST_PAIRS_AN_IMAGE = 2**21


def make_anchors(image: Sequence[int], sizes: Sequence[int], ratios: Sequence[float]) -> np.ndarray:
    """By level from P3 on, row, column, ratio of height to width, and scale."""
    levels, roots = [], np.sqrt(np.array(ratios, np.float32))[:, None]
    for level, size in enumerate(sizes, 3):
        sides = np.array([int(size * scale) for scale in SCALES], np.float32)
        halves = np.stack([(1 / roots * sides).ravel(), (roots * sides).ravel()], 1) / 2
        cells = [math.ceil(side / 2**level) for side in image]
        y, x = np.meshgrid(
            *(np.arange(n) * (side // n) for side, n in zip(image, cells, strict=True)), indexing="ij"
        )
        centres = np.stack([x, y, x, y], -1).reshape(-1, 1, 4)
        levels.append((centres + np.hstack([-halves, halves]).round()).reshape(-1, 4).astype(np.float32))
    return np.concatenate(levels)


class _Spans(NamedTuple):
    """The distinct extents of anchors along one axis, which are few, and which of them each anchor has."""

    bounds: np.ndarray
    of_anchor: np.ndarray

    def overlaps(self, low: Tensor, high: Tensor) -> Tensor:
        spans = ops.asarray(self.bounds[:, :, None, None], like=low)
        lengths = ops.clip(ops.minimum(spans[:, 1], high) - ops.maximum(spans[:, 0], low), min=0.0)
        return ops.take(lengths, ops.asarray(self.of_anchor, like=low, dtype="int64"))


class Matcher:
    """Gives each anchor the box that it overlaps most, if their IoU is `high` or more or if no anchor fits some box
    better. Other anchors are BACKGROUND below `low`, and else IGNORED. Padding is boxes without an area.
    """

    def __init__(self, anchors: np.ndarray, low: float = 0.4, high: float = 0.5) -> None:
        self.anchors, self.low, self.high = anchors, low, high
        spans = (np.unique(anchors[:, axis::2], axis=0, return_inverse=True) for axis in (0, 1))
        self._x, self._y = (_Spans(bounds, indices.ravel().astype(np.int32)) for bounds, indices in spans)
        self._areas = np.prod(anchors[:, 2:] - anchors[:, :2], 1)[:, None, None]

    def __call__(self, boxes: Tensor) -> Tensor:
        """From (images, boxes, 4) to (images, anchors)."""
        size = max(1, _MOST_PAIRS_AN_IMAGE // len(self.anchors))
        best, index, is_closest = self._best_of(boxes[:, :size])
        for start in range(size, boxes.shape[1], size):
            quality, in_group, closest = self._best_of(boxes[:, start : start + size])
            better = quality > best
            best, index = ops.where(better, quality, best), ops.where(better, in_group + start, index)
            is_closest = is_closest | closest
        unmatched = ops.where(best < self.low, ops.zeros_like(index) + BACKGROUND, IGNORED)
        return ops.permute_dims(ops.where((best >= self.high) | is_closest, index, unmatched), (1, 0))

    def _best_of(self, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left, top, right, bottom = (boxes[..., side] for side in range(4))
        shared = self._x.overlaps(left, right) * self._y.overlaps(top, bottom)
        iou = shared / ((right - left) * (bottom - top) + ops.asarray(self._areas, like=boxes) - shared)
        highest = ops.max(iou, 0)
        index = ops.argmax(iou)
        best = ops.take_along_axis(iou, index[..., None])[..., 0]
        return best, index, ops.any(iou == ops.where(highest > 0, highest, -1.0), -1)


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * sizes, sizes


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """The shift in units of the anchor's size, and the logarithm of the scale."""
    (centres, sizes), (origins, units) = _centres_and_sizes(boxes), _centres_and_sizes(anchors)
    return ops.concat([(centres - origins) / units, ops.log(sizes / units)], -1)


def decode(offsets: Tensor, anchors: Tensor) -> Tensor:
    origins, units = _centres_and_sizes(anchors)
    centres = offsets[..., :2] * units + origins
    halves = 0.5 * ops.exp(ops.clip(offsets[..., 2:], max=_LARGEST_LOG_SCALE)) * units
    return ops.concat([centres - halves, centres + halves], -1)
