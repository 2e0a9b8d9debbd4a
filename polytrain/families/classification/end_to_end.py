"""From an image of any size to its classes."""

from collections.abc import Mapping

import numpy as np

from polytrain.data.io.bands import Bands
from polytrain.export.pipeline import Value
from polytrain.families.common.end_to_end import ImagePipeline, Results
from polytrain.families.common.predicting import Prediction


class Classes(ImagePipeline):
    def __init__(self, bands: Bands | None, shorter_side: int | None, size: int, multi_label: bool) -> None:
        """Without `shorter_side`, an image is stretched."""
        super().__init__(bands)
        self._shorter_side, self._size, self._multi_label = shorter_side, size, multi_label

    def prepared(self, image: Value) -> Value:
        height, width = image.sides()
        if self._shorter_side is None:
            return self.framed(image, [height.like(self._size)] * 2, [self._size] * 2)
        factor = height.like(self._shorter_side) / height.minimum(width)
        resized = [(side * factor).round().maximum(1) for side in (height, width)]
        corner = [((side - self._size) / 2).apply("floor") for side in resized]
        return self.framed(image, resized, [self._size] * 2, corner)

    def after(self, outputs: Mapping[str, Value], image: Value) -> dict[str, Value]:
        logits = outputs["output"].take(0)
        if self._multi_label:
            return {"probabilities": logits.apply("sigmoid")}
        return {"probabilities": logits.apply("softmax"), "label": logits.apply("argmax", dtype="int64")}

    def differ(self, found: Results, expected: Prediction) -> str | None:
        gap = np.abs(found["probabilities"] - expected.probabilities).max()
        return None if gap <= 0.03 else f"its probabilities differ from the run's by up to {gap:.2f}"
