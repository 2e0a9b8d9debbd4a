"""The best detections of either detector, in a static shape, before non-maximum suppression."""

from collections.abc import Callable, Sequence

from polytrain import ops
from polytrain.ops import Tensor


def kept_candidates(
    scores: Tensor,
    index: Tensor,
    classes: int,
    boxes_at: Callable[[Tensor], Tensor],
    size: Sequence[int],
    threshold: float,
) -> dict[str, Tensor]:
    """`index` counts over places and classes, and `boxes_at` gives the corners at some places: cells or anchors."""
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
