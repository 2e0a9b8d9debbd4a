"""From an image of any size to its mask."""

from collections.abc import Mapping, Sequence

import numpy as np

from polytrain.export.pipeline import GraphValue
from polytrain.families.common import drawing
from polytrain.families.common.end_to_end import ImagePipeline
from polytrain.families.common.predicting import MaskPredictor, Predict
from polytrain.families.common.results import Prediction
from polytrain.families.common.samples import tiles
from polytrain.families.segmentation.config import SegmentationConfig
from polytrain.utils.tree import Tree


class SegmentationPredictor(MaskPredictor):
    config: SegmentationConfig

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        predicted = {} if outputs is None else {"prediction": drawing.tinted(image, outputs.argmax(-1))}
        return drawing.panels({"image": image, **predicted, "truth": drawing.tinted(image, targets)})

    def predict_images(self, predict: Predict, images: Sequence[np.ndarray]) -> list[Prediction]:
        return [Prediction(mask=self._mask_of(predict, image)) for image in images]

    def _mask_of(self, predict: Predict, image: np.ndarray) -> np.ndarray:
        mask, side = (
            np.zeros(image.shape[:2], np.min_scalar_type(len(self.data.classes) - 1)),
            self.config.eval.tile,
        )
        # A tile's edge lacks context, so it is seen and not used.
        for tile in tiles(mask.shape, side, (side or 0) // 16):
            mask[tile.inner] = predict(self.prepare_batch([image[tile.outer]]))[0][tile.within].argmax(-1)
        return mask

    def pipeline(self) -> ImagePipeline:
        return _MaskPipeline(self.config, self.data.bands)


class _MaskPipeline(ImagePipeline):
    config: SegmentationConfig
    has_free_sides = True

    def prepared(self, image: GraphValue) -> GraphValue:
        return self.padded(image, self.config.data.pad_to_multiple)

    def after(self, outputs: Mapping[str, GraphValue], image: GraphValue) -> dict[str, GraphValue]:
        mask = outputs["output"].take(0).apply("argmax", dtype="int64")
        return {"mask": mask.apply("crop", *(side.astype("int64") for side in image.sides())).astype("int32")}
