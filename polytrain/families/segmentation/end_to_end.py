"""From an image of any size to its mask."""

from collections.abc import Mapping

from polytrain.data.io.bands import Bands
from polytrain.export.pipeline import Value
from polytrain.families.common.end_to_end import ImagePipeline, masks_differ


class Mask(ImagePipeline):
    has_free_sides = True
    differ = staticmethod(masks_differ)

    def __init__(self, bands: Bands | None, multiple: int) -> None:
        super().__init__(bands)
        self._multiple = multiple

    def prepared(self, image: Value) -> Value:
        return self.padded(image, self._multiple)

    def after(self, outputs: Mapping[str, Value], image: Value) -> dict[str, Value]:
        mask = outputs["output"].take(0).apply("argmax", dtype="int64")
        return {"mask": mask.apply("crop", *(side.astype("int64") for side in image.sides())).astype("int32")}
