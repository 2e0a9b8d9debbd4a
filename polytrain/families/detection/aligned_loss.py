"""The loss of the detector without anchors, with task-aligned assignment (Feng et al., 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from polytrain import ops
from polytrain.losses import Loss
from polytrain.ops import Tensor
from polytrain.utils.tree import Tree

_CELLS_A_BOX, _IOU_POWER = 10, 6
# An image with less than one well-found object would otherwise outweigh the others.
_LEAST_QUALITY = 4.0
# Boxes are assigned in groups, so that memory does not grow with their number.
_MOST_PAIRS_AN_IMAGE = 2**20
_TINY = 1e-30


class Assignment(NamedTuple):
    """For each image and cell."""

    iou: Tensor
    """Of the cell's prediction with its box, or -1 if it has none."""
    box: Tensor
    quality: Tensor
    """The score that the cell should give its box's class."""


def assign(outputs: Tree, boxes: Tensor, flags: Tensor) -> Assignment:
    """Each box takes those of its cells whose score and IoU are best together. A cell that several take keeps the box
    that it fits best. `flags` are the boxes' classes, one-hot, with zeros for padding.
    """
    corners, cells = (ops.stop_gradient(outputs[name]) for name in ("corners", "cells"))
    chances = ops.permute_dims(ops.sqrt(ops.sigmoid(ops.stop_gradient(outputs["logits"]))), (0, 2, 1))
    size = max(1, _MOST_PAIRS_AN_IMAGE // corners.shape[1])
    best = _assign_group(cells, corners, boxes[:, :size], ops.matmul(flags[:, :size], chances))
    for start in range(size, boxes.shape[1], size):
        group = slice(start, start + size)
        rival = _assign_group(cells, corners, boxes[:, group], ops.matmul(flags[:, group], chances))
        pairs = zip(rival._replace(box=rival.box + start), best, strict=True)
        best = Assignment(*(ops.where(rival.iou > best.iou, new, old) for new, old in pairs))
    return best


def _assign_group(cells: Tensor, corners: Tensor, boxes: Tensor, chances: Tensor) -> Assignment:
    """Pairs have the axes (images, boxes, cells)."""
    true = [boxes[:, :, side, None] for side in range(4)]
    found = [corners[:, None, :, side] for side in range(4)]
    # A box that is smaller than a cell of the finest level would hold no centre.
    finest = cells[:, None, :1, 2]
    inside = [
        ops.abs(2 * cells[:, None, :, axis] - (true[axis] + true[axis + 2]))
        <= ops.maximum(true[axis + 2] - true[axis], finest)
        for axis in (0, 1)
    ]
    shared, union = _shared_and_union(true, found)
    iou = shared / union
    alignment = ops.where(inside[0] & inside[1], chances * iou**_IOU_POWER, 0.0)
    best = ops.top_k(alignment, min(_CELLS_A_BOX, alignment.shape[-1]))[0]
    iou = ops.where(alignment >= ops.clip(best[..., -1:], min=_TINY), iou, -1.0)
    factor = ops.max(iou, -1, keepdims=True) / ops.clip(best[..., :1], min=_TINY)
    highest, box = ops.max(iou, 1), ops.argmax(iou, 1)
    quality = ops.take_along_axis(alignment * factor, box[:, None], 1)[:, 0]
    return Assignment(highest, box, ops.where(highest > 0, quality, 0.0))


def _shared_and_union(a: Sequence[Tensor], b: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Of boxes that are given as their four sides."""
    width, height = (
        ops.relu(a[axis + 2] - a[axis] - ops.relu(a[axis + 2] - b[axis + 2]) - ops.relu(b[axis] - a[axis]))
        for axis in (0, 1)
    )
    shared = width * height
    return shared, ops.clip(_area(a) + _area(b) - shared, min=1e-6)


def _area(sides: Sequence[Tensor]) -> Tensor:
    return (sides[2] - sides[0]) * (sides[3] - sides[1])


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    first, second = ([boxes[..., side] for side in range(4)] for boxes in (a, b))
    shared, union = _shared_and_union(first, second)
    sides = ops.maximum(a[..., 2:], b[..., 2:]) - ops.minimum(a[..., :2], b[..., :2])
    return shared / union + union / ops.clip(sides[..., 0] * sides[..., 1], min=1e-6) - 1


@dataclass
class AlignedLoss(Loss):
    """The cross-entropy of the scores against the boxes' quality, and the GIoU loss of the boxes, weighted by it.

    Most of that entropy is about where objects are, so a softmax at a box's cells helps to tell the classes apart.
    Each is over its image's total quality. Targets hold `boxes`, padded with zeros, and their `labels`, padded with -1.
    """

    box_weight: float = 2.0
    softmax_weight: float = 0.0
    class_weights: Sequence[float] | None = None

    def sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        logits, corners = outputs["logits"], outputs["corners"]
        boxes, classes = ops.astype(targets["boxes"], corners.dtype), logits.shape[-1]
        _, box, quality = assign(outputs, boxes, ops.one_hot(targets["labels"], classes, logits.dtype))
        total = ops.clip(ops.sum(quality, 1), min=_LEAST_QUALITY)

        labels = ops.take_along_axis(targets["labels"], box)
        wanted = ops.one_hot(labels, classes, logits.dtype) * quality[..., None]
        entropy = ops.softplus(logits) - wanted * logits
        if self.softmax_weight:
            entropy = entropy - self.softmax_weight * wanted * ops.log_softmax(logits)
        if self.class_weights is not None:
            entropy = entropy * ops.where(wanted > 0, ops.asarray(self.class_weights, like=logits), 1.0)

        fit = generalised_iou(corners, ops.take_along_axis(boxes, ops.stack([box] * 4, -1), 1))
        return {
            "classes": ops.sum(ops.sum(entropy, (1, 2)) / total),
            "boxes": self.box_weight * ops.sum(ops.sum(quality * (1 - fit), 1) / total),
        }
