"""Images whose masks are drawn from polygons."""

from collections.abc import Mapping, Sequence

import numpy as np

from polytrain.data.datasets.annotated_images import AnnotatedFolder, AnnotatedImages
from polytrain.data.formats import outlines
from polytrain.data.formats.annotations import Annotations, parsing
from polytrain.data.formats.sample_tables import require_distinct
from polytrain.data.listing.context import recipe_context
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing, warn
from polytrain.storage.paths import Location
from polytrain.utils.labels import remapped

_IGNORED = "__ignore__"
_USUAL_NAMES = {"_background_": "background", "__background__": "background", "_ignore_": _IGNORED}


class OutlinedImages(AnnotatedImages):
    """Reads images with outlined objects, as a sequence of `Sample`s with a `mask`.

    The annotations may be COCO JSON with polygons or RLE, labelme JSON, YOLO polygons or CVAT XML. Class 0 is the
    background. Where objects overlap, the later one is on top. The attribute `classes` holds the names of the classes.

    Args:
        root: The folder that holds the annotations, or a COCO, CVAT or `data.yaml` file.
        split: `"train"`, `"val"` or `"test"`.
        classes: The names of the classes, with the background first. By default they are the annotations' names, sorted.
        images: The folder below which the images are looked for. By default it is `root`.
        ignore_index: The label of pixels that belong to no class, such as those in the box of an object without an
            outline.
        remap: Labels to change as masks are drawn, such as `{2: 1}`. `classes` then names the new ones.
        val_share: The share of the images that is held out if the files make no split.
    """

    def __init__(
        self,
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        images: Location | None = None,
        ignore_index: int = 255,
        remap: Mapping[int, int] | None = None,
        val_share: float = 0.2,
    ) -> None:
        super().__init__(context := recipe_context())
        folder = AnnotatedFolder(root, images, val_share, True, context)
        folder.rename({name: _USUAL_NAMES[name] for name in folder.classes & _USUAL_NAMES.keys()})
        _require_outlines(root, folder.parts, warns=split == "train")
        found = ["background", *sorted(folder.category_ids().keys() - {"background", _IGNORED})]
        drawn = list(classes) if classes and not remap else found
        self.classes = list(classes or (found if remap else require_distinct(found, "Mend the labels")))
        if ignore_index < (count := len(self.classes)) and count > 255:
            raise PolytrainError(f"The class {ignore_index} would be ignored. Set data.ignore_index={count}.")
        labels = remapped(np.append(np.arange(len(drawn)), ignore_index), remap or {})
        if any(count <= label != ignore_index for label in labels.tolist()):
            raise PolytrainError(f"{listing(found, 8)} outnumber data.classes. Name each, or remap it.")
        self._labels = labels.astype(np.uint8 if labels.max() < 256 else np.int32)
        self.paths, self.annotations, self.is_split_made = folder.select([*drawn, _IGNORED], split)

    def __getitem__(self, index: int) -> Sample:
        return Sample(self.decode(self.paths[index]), mask=self.check(index))

    def check(self, index: int) -> np.ndarray:
        """Returns the mask at `index` without decoding its image. It raises if the two do not fit each other."""
        image, size = self.annotations[index], self._checked_size(index)
        mask = np.full(size, self._labels[0])
        with parsing(lambda: f"{image.source} has a fault for {image.name}"):
            for outline, (left, top, width, height) in zip(image.outlines, image.objects.boxes, strict=True):
                if outline is None:
                    box = outlines.rectangle(left, top, left + width, top + height)
                    mask[outlines.drawn([box], *size)] = self._labels[-1]
            for outline, label in zip(image.outlines, image.objects.labels, strict=True):
                if outline is not None:
                    mask[outlines.drawn(outline, *size)] = self._labels[label]
        return mask


def _require_outlines(root: Location, parts: list[Annotations], warns: bool) -> None:
    every = [(image, outline) for part in parts for image in part.images for outline in image.outlines]
    if len(bare := [image.name for image, outline in every if outline is None]) == len(every):
        raise PolytrainError(
            f"{every[0][0].source} holds boxes, and no polygons or masks. Export those, or use the recipe `detection`."
            if every
            else f"{root} holds no images with masks or polygons. Give each image a mask of the same name in masks/ beside "
            "images/, name masks like NAME_mask.png, or export COCO JSON, labelme JSON, YOLO polygons or CVAT XML."
        )
    if warns and bare:
        where = listing(dict.fromkeys(bare))
        warn(f"{len(bare)} objects have a box and no outline, so their boxes are ignored: in {where}.")
