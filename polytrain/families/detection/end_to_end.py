"""From an image of any size to its boxes."""

from collections.abc import Mapping

import numpy as np

from polytrain.data.io.bands import Bands
from polytrain.export.pipeline import Value, stack
from polytrain.families.common.end_to_end import ImagePipeline, Results
from polytrain.families.common.mistakes import overlaps
from polytrain.families.common.predicting import Prediction
from polytrain.families.detection.selection import Selection

_COMPARED = 20


class Boxes(ImagePipeline):
    def __init__(
        self, bands: Bands | None, size: tuple[int, int], selection: Selection, threshold: float
    ) -> None:
        super().__init__(bands)
        self._size, self._selection, self._threshold = size, selection, threshold

    def _filled(self, image: Value) -> list[Value]:
        """As `FitInside.filled`."""
        sides = image.sides()
        ratios = [side.like(most) / side for side, most in zip(sides, self._size, strict=True)]
        ratios = ratios if self._selection.fit.stretch else [ratios[0].minimum(ratios[1])] * 2
        return [(side * ratio).round().maximum(1) for side, ratio in zip(sides, ratios, strict=True)]

    def prepared(self, image: Value) -> Value:
        return self.framed(image, self._filled(image), self._size)

    def after(self, outputs: Mapping[str, Value], image: Value) -> dict[str, Value]:
        """As `Selection`."""
        filled, sides = (stack(own[::-1] * 2).astype("float32") for own in (self._filled(image), image.sides()))
        boxes, scores, labels = (outputs[name].take(0) for name in ("boxes", "scores", "labels"))
        boxes = boxes.minimum(filled)
        # Boxes of different classes are moved apart, so that they cannot suppress each other.
        apart = boxes + labels.astype("float32").reshape(-1, 1) * (max(self._size) + 1)
        kept = apart.apply("nms", scores, dtype="int64", iou=self._selection.iou, limit=self._selection.limit)
        return {
            "boxes": boxes.take(kept) * sides / filled,
            "scores": scores.take(kept),
            "labels": labels.take(kept),
        }

    def differ(self, found: Results, expected: Prediction) -> str | None:
        """A rounded pixel may tip a box over the threshold, or swap two that overlap."""
        assert expected.boxes is not None
        best = np.flatnonzero(
            (expected.scores > self._threshold + 0.02) & (expected.boxes[:, 2:] > expected.boxes[:, :2]).all(1)
        )[:_COMPARED]
        is_alike = (
            (overlaps(expected.boxes[best], found["boxes"]) > 0.5)
            & (expected.labels[best, None] == found["labels"])
            & (np.abs(expected.scores[best, None] - found["scores"]) < 0.05)
        )
        lost = int((~is_alike.any(1)).sum())
        return f"it lacks {lost} of the run's {len(best)} best boxes" if lost > len(best) / 4 else None
