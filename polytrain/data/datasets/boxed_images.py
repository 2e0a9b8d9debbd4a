"""Images with boxes, in whichever layout a labelling tool wrote them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from polytrain.data.datasets import annotated_images
from polytrain.data.formats.annotations import AnnotatedImage, to_corners
from polytrain.data.formats.finding import find_annotations
from polytrain.data.io import files, tables
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import Fingerprint, file_digest
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing, warn
from polytrain.storage.paths import Location

_JOINING = "Mend the labels, or set 'data.remap={{{name}: {other}}}'"


class BoxedImages(files.ImageReader):
    """Reads images with boxes, as a sequence of `Sample`s with `boxes` and `box_labels`.

    The annotations may be COCO JSON, Pascal VOC XML, YOLO text, labelme JSON, CVAT XML or CSV, and the format is found by
    itself. The attribute `classes` holds the names of the classes, `category_ids` their COCO ids, and `annotations` the
    truth that `metrics.COCO` takes.

    Args:
        root: The folder that holds the annotations, or a CSV, COCO, CVAT or `data.yaml` file.
        split: `"train"`, `"val"` or `"test"`.
        classes: The names of the classes, in the order of their labels. By default they are the annotations'
            names, sorted.
        images: The folder below which the images are looked for. By default it is `root`.
        remap: New names for classes. Classes that get the same name are joined, and one that gets None is
            dropped.
        val_share: The share of the images that is held out if the files make no split.
    """

    def __init__(
        self,
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        images: Location | None = None,
        remap: Mapping[str, str | None] | None = None,
        val_share: float = 0.2,
        context: DataContext | None = None,
    ) -> None:
        given, root = Path(root).expanduser(), files.data_folder(root)
        index = files.FileIndex(root if images is None else files.require_folder(images))
        if not (found := find_annotations(given, root, index, with_outlines=False)):
            raise PolytrainError(
                f"{given} holds no boxes. Export the labels there as COCO JSON, Pascal VOC XML, YOLO text, "
                "labelme JSON or CVAT XML."
            )
        found = annotated_images.renamed(found, remap or {})
        ids = annotated_images.category_ids(found, val_share)
        self.classes = list(classes or tables.require_distinct(sorted(ids), _JOINING))
        self.category_ids = [ids.get(name, -1) for name in self.classes]
        if -1 in self.category_ids:
            self.category_ids = list(range(1, len(self.classes) + 1))
        self.annotations, self.paths, self.is_split_made = annotated_images.choose(
            found, self.classes, index, split, val_share
        )
        if split == "train":
            _warn_of_empty_boxes(self.annotations)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        boxes, labels, _ = self.boxes(index)
        return Sample(self._read_image(self.paths[index]), boxes=boxes, box_labels=labels)

    def check(self, index: int) -> np.ndarray:
        """Returns the labels of the boxes at `index` without decoding the image. It raises if the image's size
        is wrong.
        """
        return self.boxes(index)[1]

    def fingerprint(self, index: int) -> Fingerprint:
        """Returns digests of the sample at `index`, by which a run knows it after its file was renamed."""
        return Fingerprint(
            file_digest(self.paths[index]), annotated_images.label_digest(self.annotations[index])
        )

    def annotation(self, index: int) -> AnnotatedImage:
        """Returns all that is annotated in the image at `index`, with its crowds and difficult objects."""
        return self.annotations[index]

    def boxes(self, index: int) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
        """Returns the corners and the labels of the boxes at `index`, and the image's height and width.

        Crowds, difficult objects and boxes without an area inside the image are left out.
        """
        objects, size = (
            self.annotations[index].objects,
            annotated_images.checked_size(self.annotations[index], self.paths[index]),
        )
        boxes = to_corners(objects.boxes).clip(0, size[::-1] * 2)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & ~objects.crowd
        return boxes[kept], objects.labels[kept], size


def _warn_of_empty_boxes(images: Sequence[AnnotatedImage]) -> None:
    counts = [int((image.objects.boxes[:, 2:] <= 0).any(1).sum()) for image in images]
    if names := [image.name for image, count in zip(images, counts, strict=True) if count]:
        warn(f"Boxes of zero size are left out of training: {sum(counts)}, in {listing(names)}.")
