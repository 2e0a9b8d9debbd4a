"""The resizing, the padding and the last steps that an end-to-end export holds round an image network."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from polytrain.data.io.bands import NO_DATA, Bands
from polytrain.data.transforms.images import GREY
from polytrain.export.pipeline import GraphValue
from polytrain.families.common.config import Config
from polytrain.families.common.results import Prediction

ExportResults = Mapping[str, np.ndarray]


class ImagePipeline:
    """A family says how an image is `prepared`, what comes `after` the network, and when results `differ`."""

    has_free_sides = False

    def __init__(self, config: Config, bands: Bands | None) -> None:
        self.config, self._bands = config, bands
        self.dtype, self.bands = ("uint8", 3) if bands is None else ("float32", len(bands.mean))
        self._fill = GREY if bands is None else 0
        self.trials: list[tuple[np.ndarray, Prediction]] = []
        """Images as the export takes them, with what the run finds in them."""

    def before(self, image: GraphValue) -> GraphValue:
        if self._bands is None:
            prepared = self.prepared(image.astype("float32")).round().astype("uint8")
        else:
            is_known = abs(image).apply("less", NO_DATA, dtype="bool")
            prepared = self.prepared(((image - self._bands.mean) / self._bands.std).apply("where", is_known, 0))
        return prepared.apply("batch")

    def prepared(self, image: GraphValue) -> GraphValue:
        raise NotImplementedError

    def after(self, outputs: Mapping[str, GraphValue], image: GraphValue) -> dict[str, GraphValue]:
        raise NotImplementedError

    def differ(self, found: ExportResults, expected: Prediction) -> str | None:
        """By default the masks are compared."""
        assert expected.mask is not None
        if found["mask"].shape != expected.mask.shape:
            return f"its mask has the shape {found['mask'].shape} for an image of {expected.mask.shape}"
        share = (found["mask"] != expected.mask).mean()
        return f"{share:.0%} of its mask's pixels differ from the run's" if share > 0.03 else None

    def differences(self, run: Callable[[np.ndarray], ExportResults]) -> str | None:
        return next(filter(None, (self.differ(run(image), expected) for image, expected in self.trials)), None)

    def framed(
        self,
        image: GraphValue,
        resized: Sequence[GraphValue],
        frame: Sequence[int],
        corner: Sequence[GraphValue | int] = (0, 0),
    ) -> GraphValue:
        """A window of the resized image, as OpenCV resizes it. What lies outside the image is filled."""
        sides = image.sides()
        shrinks = [(new * 2).below(old) for new, old in zip(resized, sides, strict=True)]
        by_area = shrinks[0].maximum(shrinks[1]).astype("float32")
        matrices = []
        for old, new, length, start in zip(sides, resized, frame, corner, strict=True):
            cells, scale = old.arange().astype("float32"), (old / new).astype("float32")
            rows = (old.like(np.arange(length)[:, None]) + start).astype("float32")
            centres = ((rows + 0.5) * scale - 0.5).maximum(0).minimum(old.astype("float32") - 1)
            linear = (rows.like(1) - abs(cells - centres)).maximum(0)
            area = (((rows + 1) * scale).minimum(cells + 1) - (rows * scale).maximum(cells)).maximum(0) / scale
            is_inside = rows.like(-1).below(rows) * rows.below(new.astype("float32"))
            matrices.append((linear + (area - linear) * by_area) * is_inside)
        return mixed(image - self._fill, *matrices) + self._fill

    def padded(self, image: GraphValue, multiple: int) -> GraphValue:
        spare = [(side / multiple).apply("ceil") * multiple - side for side in image.sides()]
        return (image - self._fill).apply("pad", *(cells.astype("int64") for cells in spare)) + self._fill


def mixed(image: GraphValue, rows: GraphValue, columns: GraphValue) -> GraphValue:
    """Each new row and column is a weighted sum of the old ones."""
    return (rows @ image.transpose(2, 0, 1) @ columns.transpose(1, 0)).transpose(1, 2, 0)
