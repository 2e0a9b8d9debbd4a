"""Images whose masks are drawn from polygons."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from polytrain.data.datasets import annotated_images
from polytrain.data.formats import outlines
from polytrain.data.formats.finding import Parts, find_annotations
from polytrain.data.io import files, tables
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import Fingerprint, file_digest
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing, warn
from polytrain.storage.paths import Location
from polytrain.utils.labels import remapped

_BACKGROUND, _IGNORED = ("background", "_background_", "__background__"), ("__ignore__", "_ignore_")


class OutlinedImages(files.ImageReader):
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
        context: DataContext | None = None,
    ) -> None:
        given, root = Path(root).expanduser(), files.data_folder(root)
        index = files.FileIndex(root if images is None else files.require_folder(images))
        found = _with_plain_names(find_annotations(given, root, index, with_outlines=True))
        _require_outlines(root, found, warns=split == "train")
        names = annotated_images.category_ids(found, val_share).keys() - {"background", _IGNORED[0]}
        own = ["background", *sorted(names)]
        drawn = list(classes) if classes and not remap else own
        if not classes and not remap:
            tables.require_distinct(own, "Mend the labels")
        self.classes = list(classes or own)
        if ignore_index < len(self.classes) and len(self.classes) > 255:
            raise PolytrainError(
                f"There are {len(self.classes)} classes, and the label {ignore_index} is ignored. Set "
                f"data.ignore_index={len(self.classes)}."
            )
        self._labels = remapped(np.append(np.arange(len(drawn)), ignore_index), remap or {})
        if any(len(self.classes) <= label != ignore_index for label in self._labels.tolist()):
            raise PolytrainError(
                f"The labels of {listing(own, 8)} outnumber data.classes. Name each, or remap it."
            )
        self._labels = self._labels.astype(np.uint8 if self._labels.max() < 256 else np.int32)
        self.annotations, self.paths, self.is_split_made = annotated_images.choose(
            found, [*drawn, _IGNORED[0]], index, split, val_share
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        return Sample(self._read_image(self.paths[index]), mask=self.check(index))

    def check(self, index: int) -> np.ndarray:
        """Returns the mask at `index` without decoding its image. It raises if the two do not fit each other."""
        image = self.annotations[index]
        size = annotated_images.checked_size(image, self.paths[index])
        mask = np.full(size, self._labels[0])
        objects = zip(image.outlines, image.objects.boxes, image.objects.labels, strict=True)
        try:
            for outline, (left, top, width, height), label in sorted(
                objects, key=lambda own: own[0] is not None
            ):
                box: outlines.Outline = [outlines.rectangle(left, top, left + width, top + height)]
                mask[outlines.drawn(box if outline is None else outline, *size)] = self._labels[
                    -1 if outline is None else label
                ]
        except (ValueError, TypeError, OverflowError) as error:
            raise PolytrainError(
                f"{image.source} has a fault for {image.name}: {error}. Mend it there."
            ) from None
        return mask

    def fingerprint(self, index: int) -> Fingerprint:
        """Returns digests of the sample at `index`, by which a run knows it after its file was renamed."""
        return Fingerprint(
            file_digest(self.paths[index]), annotated_images.label_digest(self.annotations[index])
        )


def _with_plain_names(found: Parts) -> Parts:
    usual = dict.fromkeys(_BACKGROUND, "background") | dict.fromkeys(_IGNORED, _IGNORED[0])
    names = {name for _, own in found for name in own.classes}
    return annotated_images.renamed(
        found, {name: usual[name] for name in names if usual.get(name, name) != name}
    )


def _require_outlines(root: Path, found: Parts, warns: bool) -> None:
    every = [(image, own) for _, annotations in found for image in annotations.images for own in image.outlines]
    if all(own is None for _, own in every):
        raise PolytrainError(
            f"{every[0][0].source} holds boxes, and no polygons or masks. Export those, or use the recipe `detection`."
            if every
            else f"{root} holds no images with masks or polygons. Give each image a mask of the same name in masks/ beside "
            "images/, name masks like NAME_mask.png, or export COCO JSON, labelme JSON, YOLO polygons or CVAT XML."
        )
    if warns and (bare := [image.name for image, own in every if own is None]):
        warn(
            f"{len(bare)} objects have a box and no outline, so their boxes are ignored: in {listing(dict.fromkeys(bare))}."
        )
