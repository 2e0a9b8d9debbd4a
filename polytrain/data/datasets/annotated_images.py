"""Images with boxes or outlines, in whichever layout a labelling tool wrote them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from polytrain.data.datasets.base import ImageReader
from polytrain.data.formats import outlines
from polytrain.data.formats.annotation_files import find_annotations
from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects, parsing, to_corners
from polytrain.data.formats.sample_tables import require_distinct
from polytrain.data.listing.context import DataContext, recipe_context
from polytrain.data.listing.file_index import FileIndex
from polytrain.data.listing.fingerprints import digest
from polytrain.data.listing.folders import data_folder, require_folder
from polytrain.data.listing.selection import Listed, does_test_validate, rarest_labels, select
from polytrain.data.listing.splits import source_of
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing, require_choice, warn
from polytrain.storage.paths import Location
from polytrain.utils.labels import remapped

_JOINING = "Mend the labels, or set 'data.remap={{{name}: {other}}}'"
_IGNORED = "__ignore__"
_USUAL_NAMES = {"_background_": "background", "__background__": "background", "_ignore_": _IGNORED}


class _AnnotatedFolder:
    """The annotations of all splits."""

    def __init__(
        self, root: Location, images: Location | None, share: float, with_outlines: bool, context: DataContext
    ) -> None:
        folder, self._share, self._context = data_folder(root), share, context
        self._index = FileIndex(folder if images is None else require_folder(images), context)
        self.parts = find_annotations(Path(root).expanduser(), self._index, with_outlines, context)
        self.classes = {name for part in self.parts for name in part.classes}
        named = {part.split for part in self.parts}
        self._is_test_apart = "val" in named or (named != {"test"} and not does_test_validate(share, context))

    def rename(self, remap: Mapping[str, str | None]) -> None:
        for name in remap:
            require_choice("class in data.remap", name, self.classes)
        self.parts = [_renamed(part, remap) if remap else part for part in self.parts]

    def category_ids(self) -> dict[str, int]:
        """By class, with -1 where the format has none. Roboflow's unused category 0 names the project."""
        ids: dict[str, int] = {}
        # The test split must not change the network, unless it stands in for validation.
        counted = (part for part in self.parts if part.split != "test" or not self._is_test_apart)
        for images, classes, keys, _ in counted:
            used = {label for image in images for label in image.objects.labels.tolist()}
            is_roboflows = any(".rf." in image.name for image in images[:1])
            for label, (name, key) in enumerate(zip(classes, keys or [-1] * len(classes), strict=True)):
                if label in used or not (name in classes[label + 1 :] or (key == 0 and is_roboflows)):
                    ids.setdefault(name, key)
        return ids

    def select(self, classes: Sequence[str], split: str) -> tuple[list[Path], list[AnnotatedImage], bool]:
        """The images of a split, and whether it was made. A missing one is a fault only in the split that is asked for."""
        context, index, faults = self._context, self._index, {}
        listed: list[Listed[Path, AnnotatedImage]] = []
        for part in self.parts:
            is_apart = part.split == "test" != split and self._is_test_apart
            for image in _relabelled(part, classes, context.lenient() if is_apart else context):
                try:
                    path = index.find(image.name, image.source or index.folder)
                except PolytrainError as error:
                    faults[path := index.folder / "missing" / str(len(listed))] = error
                listed.append(Listed(path, image, part.split, source_of(image.name), image.source))
        context.usage.use("images", (sample.file for sample in listed))
        strata = partial(rarest_labels, (sample.label.objects.labels for sample in listed))
        chosen, is_made = select(listed, split, self._share, context, strata, _objects_digest)
        for sample in chosen:
            if sample.file in faults:
                context.report(faults[sample.file])
        chosen = [sample for sample in chosen if sample.file not in faults]
        return [sample.file for sample in chosen], [sample.label for sample in chosen], is_made


class AnnotatedImages(ImageReader):
    annotations: list[AnnotatedImage]

    def _label_digest(self, index: int) -> str:
        return _objects_digest(self.annotations[index])

    def _checked_size(self, index: int) -> tuple[int, int]:
        image, size = self.annotations[index], self.image_size(index)
        if image.size and image.size != size:
            raise PolytrainError(
                f"{self.paths[index]} is {size[1]}x{size[0]} pixels once it is upright, but {image.source} says "
                f"{image.size[1]}x{image.size[0]}. Use the image that was labelled, or mend the size and the boxes there."
            )
        return size


def _objects_digest(image: AnnotatedImage) -> str:
    return digest(*(column.tobytes() for column in image.objects))


def _renamed(part: Annotations, remap: Mapping[str, str | None]) -> Annotations:
    names = [remap.get(name, name) for name in part.classes]
    classes = [name for name in dict.fromkeys(names) if name is not None]
    table = np.array([-1 if name is None else classes.index(name) for name in names], np.int64)
    images = []
    for image in part.images:
        kept = (labels := table[image.objects.labels]) >= 0
        objects = Objects(*(column[kept] for column in image.objects._replace(labels=labels)))
        images.append(image._replace(objects=objects, outlines=list(compress(image.outlines, kept))))
    return Annotations(images, classes, None, part.split)


def _relabelled(part: Annotations, classes: Sequence[str], context: DataContext) -> Iterator[AnnotatedImage]:
    label_of = {name: label for label, name in enumerate(classes)}
    table = np.array([label_of.get(name, -1) for name in part.classes], np.int64)
    for image in part.images:
        if ((labels := table[image.objects.labels]) < 0).any():
            name = part.classes[image.objects.labels[labels.argmin()]]
            context.report_class(f"{name!r} in {image.source}", classes)
        else:
            yield image._replace(objects=image.objects._replace(labels=labels))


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
        if not (folder := _AnnotatedFolder(root, images, val_share, False, context)).parts:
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
        trained = self.annotations if split == "train" else []
        if empty := [image.name for image in trained for box in image.objects.boxes if min(box[2:]) <= 0]:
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
        folder = _AnnotatedFolder(root, images, val_share, True, context)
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
