"""Images with boxes, in whichever layout a labelling tool wrote them."""

from collections.abc import Mapping, Sequence

import numpy as np

from polytrain.data.datasets.annotated_images import AnnotatedFolder, AnnotatedImages
from polytrain.data.formats.annotations import AnnotatedImage, to_corners
from polytrain.data.formats.sample_tables import require_distinct
from polytrain.data.listing.context import recipe_context
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing, warn
from polytrain.storage.paths import Location

_JOINING = "Mend the labels, or set 'data.remap={{{name}: {other}}}'"


class BoxedImages(AnnotatedImages):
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
    ) -> None:
        super().__init__(context := recipe_context())
        if not (folder := AnnotatedFolder(root, images, val_share, False, context)).parts:
            raise PolytrainError(
                f"{root} holds no boxes. Export the labels there as COCO JSON, Pascal VOC XML, YOLO text, "
                "labelme JSON or CVAT XML."
            )
        folder.rename(remap or {})
        ids = folder.category_ids()
        self.classes = list(classes or require_distinct(sorted(ids), _JOINING))
        self.category_ids = [ids.get(name, -1) for name in self.classes]
        if -1 in self.category_ids:
            self.category_ids = list(range(1, len(self.classes) + 1))
        self.paths, self.annotations, self.is_split_made = folder.select(self.classes, split)
        empty = [image.name for image in self.annotations for box in image.objects.boxes if min(box[2:]) <= 0]
        if empty and split == "train":
            where = listing(dict.fromkeys(empty))
            warn(f"Boxes of zero size are left out of training: {len(empty)}, in {where}.")

    def __getitem__(self, index: int) -> Sample:
        boxes, labels, _ = self.boxes(index)
        return Sample(self.decode(self.paths[index]), boxes=boxes, box_labels=labels)

    def check(self, index: int) -> np.ndarray:
        """Returns the labels of the boxes at `index` without decoding the image. It raises if its size is wrong."""
        return self.boxes(index)[1]

    def annotation(self, index: int) -> AnnotatedImage:
        """Returns all that is annotated in the image at `index`, with its crowds and difficult objects."""
        return self.annotations[index]

    def boxes(self, index: int) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
        """Returns the corners and the labels of the boxes at `index`, and the image's height and width.

        Crowds, difficult objects and boxes without an area inside the image are left out.
        """
        objects, size = self.annotations[index].objects, self._checked_size(index)
        boxes = to_corners(objects.boxes).clip(0, size[::-1] * 2)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & ~objects.crowd
        return boxes[kept], objects.labels[kept], size
