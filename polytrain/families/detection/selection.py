"""From the network's candidates to the detections in the original image, on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.data.formats.coco import write_results
from polytrain.data.transforms import FitInside
from polytrain.errors import PolytrainError
from polytrain.families.common.predicting import batches
from polytrain.families.common.samples import tiles
from polytrain.metrics.coco import COCO, ScoredImages
from polytrain.utils.tree import Tree


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The IoU of each pair of boxes."""
    shared = np.prod((np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0), -1)
    areas = [np.prod(boxes[:, 2:] - boxes[:, :2], -1) for boxes in (a, b)]
    return shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12)


def suppress(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, iou: float, limit: int) -> np.ndarray:
    """Class-wise NMS: the indices of at most `limit` boxes, best first. Boxes with the label -1 are padding."""
    order = np.argsort(-scores, kind="stable")
    order = order[labels[order] >= 0]
    (left, top, right, bottom), labels = np.ascontiguousarray(boxes[order].T), labels[order]
    areas, is_open = (right - left) * (bottom - top), np.ones(len(order), bool)
    kept: list[int] = []
    while len(kept) < limit and is_open.any():
        kept.append(best := int(is_open.argmax()))
        widths = np.maximum(np.minimum(right, right[best]) - np.maximum(left, left[best]), 0)
        shared = widths * np.maximum(np.minimum(bottom, bottom[best]) - np.maximum(top, top[best]), 0)
        is_open &= (labels != labels[best]) | ~(shared > iou * (areas + areas[best] - shared))
        is_open[best] = False
    return order[kept]


@dataclass(frozen=True)
class BoxSelection:
    fit: FitInside
    iou: float
    limit: int

    def __call__(self, candidates: Tree, size: Sequence[int]) -> Tree:
        """One image's boxes, scores and labels, with the boxes as corners in the pixels of its original `size`."""
        filled = np.array(self.fit.filled(size)[::-1] * 2)
        boxes, scores, labels = candidates["boxes"], candidates["scores"], candidates["labels"]
        boxes = np.minimum(boxes, filled.astype(boxes.dtype))
        kept = suppress(boxes, scores, labels, self.iou, self.limit)
        return boxes[kept] * np.tile(size[::-1], 2) / filled, scores[kept], labels[kept]


def in_tiles(
    image: np.ndarray, side: int, detect: Callable[[list[np.ndarray]], list[Tree]], iou: float
) -> Tree:
    """Tiles overlap by a quarter, and each keeps the boxes whose centres lie in its own part of the image."""
    found = []
    for batch in batches(tiles(image.shape[:2], side, side // 8), lambda tile: image[tile.outer], 8):
        detections = detect([image[tile.outer] for tile in batch])
        for tile, (boxes, scores, labels) in zip(batch, detections, strict=True):
            boxes = boxes + [span.start for span in tile.outer[::-1]] * 2
            centres, (rows, columns) = (boxes[:, :2] + boxes[:, 2:]) / 2, tile.inner
            # Two tiles may disagree a little on where a centre lies.
            low, high = [columns.start - 4, rows.start - 4], [columns.stop + 4, rows.stop + 4]
            is_inside = ((centres >= low) & (centres < high)).all(1)
            found.append((boxes[is_inside], scores[is_inside], labels[is_inside]))
    boxes, scores, labels = map(np.concatenate, zip(*found, strict=True))
    kept = suppress(boxes, scores, labels, iou, len(boxes))
    return boxes[kept], scores[kept], labels[kept]


class DetectorCOCO(COCO):
    """The COCO metric for a detector's candidates. With `results`, it writes the detections to that file."""

    def __init__(
        self,
        *arguments: Any,
        selection: BoxSelection,
        results: str | None,
        category_ids: Sequence[int],
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self.selection, self.results, self.category_ids = selection, results, category_ids

    def reduce(self, outputs: Tree, targets: Tree) -> Tree:
        return *super().reduce(outputs, targets), targets["size"]

    def update(self, state: ScoredImages, reduced: Tree) -> ScoredImages:
        for boxes, scores, labels, number, size in zip(*reduced, strict=True):
            found = self.selection({"boxes": boxes, "scores": scores, "labels": labels}, size.tolist())
            state = super().update(state, (*([part] for part in found), [number]))
        return state

    def compute(self, state: ScoredImages) -> dict[str, Any]:
        if self.results is not None and state:
            found = [({"image_id": image.id, "file_name": image.name}, boxes) for image, boxes in state]
            try:
                write_results(Path(self.results), found, self.category_ids)
            except OSError as error:
                raise PolytrainError(
                    f"Cannot write {self.results}: {error.strerror}. Change eval.results."
                ) from None
        return super().compute(state)
