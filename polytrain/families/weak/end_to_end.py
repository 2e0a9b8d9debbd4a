"""From an image of any size to its mask."""

from collections.abc import Mapping

import numpy as np

from polytrain.data.io.bands import Bands
from polytrain.export.pipeline import Value
from polytrain.families.common.end_to_end import ImagePipeline, masks_differ, mixed
from polytrain.families.weak.scoring import MaskMaker


class Mask(ImagePipeline):
    differ = staticmethod(masks_differ)

    def __init__(self, bands: Bands | None, size: int, maker: MaskMaker, classes: int) -> None:
        super().__init__(bands)
        self._size, self._maker, self._classes = size, maker, classes

    def prepared(self, image: Value) -> Value:
        return self.framed(image, [image.sides()[0].like(self._size)] * 2, [self._size] * 2)

    def after(self, outputs: Mapping[str, Value], image: Value) -> dict[str, Value]:
        """As `MaskMaker`."""
        maps, chances = outputs["refined"].take(0), outputs["scores"].take(0).apply("sigmoid")
        large = mixed(maps, *map(_as_pillow_resizes, maps.sides(), image.sides()))
        is_kept = chances.like([1]).apply("concat", chances.like(self._maker.threshold).below(chances))
        powers = np.append(self._maker.background_power, np.ones(self._classes - 1))
        merits = large.maximum(0).apply("power", powers) + (is_kept - 1) * 2
        return {"mask": merits.apply("argmax", dtype="int64").astype("int32")}


def _as_pillow_resizes(old: Value, new: Value) -> Value:
    """Its triangle widens as it shrinks."""
    scale = (old / new).astype("float32")
    cells, rows = old.arange().astype("float32") + 0.5, new.arange().astype("float32").reshape(-1, 1) + 0.5
    weights = (scale.like(1) - abs(cells - rows * scale) / scale.maximum(1)).maximum(0)
    return weights / (weights @ (cells * 0 + 1).reshape(-1, 1))
