"""From an image of any size to its mask, and pictures of the steps between."""

from collections.abc import Mapping, Sequence

import numpy as np

from polytrain.data import Sample
from polytrain.data.transforms.images import resize
from polytrain.export.pipeline import GraphValue
from polytrain.families.common import drawing
from polytrain.families.common.end_to_end import ImagePipeline, mixed
from polytrain.families.common.predicting import MaskPredictor, Mistake, Predict, mask_mistake, sigmoid
from polytrain.families.common.results import Prediction
from polytrain.families.weak.config import WeakConfig
from polytrain.families.weak.refinement import pseudo_masks
from polytrain.families.weak.scoring import MaskMaker, true_masks
from polytrain.utils.tree import Tree


class WeakPredictor(MaskPredictor):
    config: WeakConfig
    unstable_outputs = ("sure",)

    @property
    def masks(self) -> MaskMaker:
        return MaskMaker(self.config.eval.threshold, self.config.eval.background_power)

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        panels = {", ".join(self.data.classes[label] for label in np.flatnonzero(targets["tags"])[1:]): image}
        if outputs is not None:
            raw = np.exp(outputs["logits"] - np.logaddexp.reduce(outputs["logits"], -1, keepdims=True))
            for title, masks in (("class maps", raw), ("refined maps", outputs["refined"])):
                panels[title] = drawing.tinted(image, self.masks(masks, outputs["scores"], image.shape))
            pseudo = pseudo_masks(outputs["sure"][None], targets["tags"][None], np)[0]
            labels = np.where(pseudo.any(-1), pseudo.argmax(-1), 255)
            small = Sample(image[: len(pseudo), : pseudo.shape[1]], mask=labels)
            panels["pseudo mask"] = drawing.tinted(image, np.asarray(resize(small, *image.shape[:2]).mask))
        return drawing.panels(panels)

    def mistake(self, targets: Tree, outputs: Tree) -> Mistake:
        if (truth := true_masks(self.data)[int(targets["image"])]) is None:
            error = np.abs(sigmoid(outputs["scores"]) - targets["tags"][1:]).max()
            return Mistake(float(error), "no mask")
        found = self.masks(outputs["refined"], outputs["scores"], truth.shape)
        return mask_mistake(truth, found, self.config.data.ignore_index)

    def predict_images(self, predict: Predict, images: Sequence[np.ndarray]) -> list[Prediction]:
        outputs = predict(self.prepare_batch(images))
        rows = zip(outputs["refined"], outputs["scores"], images, strict=True)
        return [Prediction(mask=self.masks(maps, scores, image.shape)) for maps, scores, image in rows]

    def preprocessing(self) -> dict[str, object]:
        rule = (
            "Resize `refined` to the image, bilinearly. Raise its first map to `background_power`, drop each class whose "
            "sigmoid of `scores` is not above `threshold`, and take the largest map at each pixel."
        )
        return super().preprocessing() | {"postprocessing": {**vars(self.masks), "rule": rule}}

    def pipeline(self) -> ImagePipeline:
        return _WeakPipeline(self.config, self.data.bands)


class _WeakPipeline(ImagePipeline):
    config: WeakConfig

    def prepared(self, image: GraphValue) -> GraphValue:
        size = self.config.data.size
        return self.framed(image, [image.sides()[0].like(size)] * 2, [size] * 2)

    def after(self, outputs: Mapping[str, GraphValue], image: GraphValue) -> dict[str, GraphValue]:
        """As `MaskMaker`."""
        maps, chances = outputs["refined"].take(0), outputs["scores"].take(0).apply("sigmoid")
        large = mixed(maps, *map(_as_pillow_resizes, maps.sides(), image.sides()))
        is_kept = chances.like([1]).apply("concat", chances.like(self.config.eval.threshold).below(chances))
        powers = np.append(self.config.eval.background_power, np.ones(len(self.config.data.classes or ()) - 1))
        merits = large.maximum(0).apply("power", powers) + (is_kept - 1) * 2
        return {"mask": merits.apply("argmax", dtype="int64").astype("int32")}


def _as_pillow_resizes(old: GraphValue, new: GraphValue) -> GraphValue:
    """Its triangle widens as it shrinks."""
    scale = (old / new).astype("float32")
    cells, rows = old.arange().astype("float32") + 0.5, new.arange().astype("float32").reshape(-1, 1) + 0.5
    weights = (scale.like(1) - abs(cells - rows * scale) / scale.maximum(1)).maximum(0)
    return weights / (weights @ (cells * 0 + 1).reshape(-1, 1))
