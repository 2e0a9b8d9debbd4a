"""Images with boxes, in whichever layout a labelling tool wrote them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from polytrain.data import faults, files, splits
from polytrain.data.annotations import AnnotatedImage, Annotations, Objects, to_corners
from polytrain.data.box_tables import read_box_tables
from polytrain.data.coco import read_coco
from polytrain.data.samples import Sample
from polytrain.data.voc_xml import read_voc_xml
from polytrain.data.yolo import read_yolo
from polytrain.errors import PolytrainError, listing, require_choice, warn
from polytrain.runs.places import Location


class BoxedImages:
    """One split of a folder of COCO JSON, Pascal VOC XML, YOLO text or CSV lists.

    Images are looked for below `images`, by default `root`. Classes are in the order of their names, unless
    `classes` gives one. Where the files make no split, `val_share` is held out. `remap` renames
    classes, which can join them, and drops those that it gives None.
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
        given, root = Path(root).expanduser(), files.data_folder(root)
        index = files.FileIndex(root if images is None else files.require_folder(images))
        found = _renamed(_annotations(given, root, index), remap or {})
        ids = _category_ids([annotations for _, annotations in found])
        self.classes = list(classes or sorted(ids))
        self.category_ids = [ids.get(name, -1) for name in self.classes]
        if -1 in self.category_ids:
            self.category_ids = list(range(1, len(self.classes) + 1))
        parts = [part for part, annotations in found for _ in annotations.images]
        every = [image for _, annotations in found for image in _relabelled(annotations, self.classes)]
        strata = splits.rarest_labels([image.objects.labels for image in every])
        chosen, self.is_split_made = splits.pick(
            parts, [splits.source_of(image.name) for image in every], strata, split, val_share
        )
        pairs = faults.each(
            lambda own: (own, index.find(own.name, own.source or root)), [every[own] for own in chosen]
        )
        self.annotations, self.paths = [image for image, _ in pairs], [path for _, path in pairs]
        if split == "train":
            _warn_of_empty_boxes(self.annotations)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        boxes, labels, _ = self.boxes(index)
        return Sample(files.read_image(self.paths[index]), boxes=boxes, box_labels=labels)

    def check(self, index: int) -> np.ndarray:
        """Raise for an image that does not fit its annotation, and give its labels, without decoding it."""
        return self.boxes(index)[1]

    def annotation(self, index: int) -> AnnotatedImage:
        return self.annotations[index]

    def boxes(self, index: int) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
        """The corners and labels of the boxes that are no crowds and have an area inside the image, and its size."""
        (_, _, objects, annotated, source), size = self.annotations[index], files.image_size(self.paths[index])
        if annotated not in (None, size):
            raise PolytrainError(
                f"{self.paths[index]} is {size[1]}x{size[0]} pixels once it is upright, but {source} says "
                f"{annotated[1]}x{annotated[0]}. Use the image that was labelled, or mend the size there."
            )
        boxes = to_corners(objects.boxes).clip(0, size[::-1] * 2)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & ~objects.crowd
        return boxes[kept], objects.labels[kept], size


_Parts = list[tuple[str | None, Annotations]]
"""What each annotation file or group of them holds, with the split that it is for."""


def _annotations(given: Path, root: Path, images: files.FileIndex) -> _Parts:
    if given.is_file():
        return list(read_box_tables(given, root))
    if documents := [path for path in files.find_files(root, (".json",)) if _is_coco(path)]:
        # COCO's own folder holds captions and keypoints too.
        documents = [path for path in documents if path.name.startswith("instances")] or documents
        return [(splits.split_named_in(path.relative_to(root)), read_coco(path)) for path in documents]
    if paths := files.find_files(root, (".xml",)):
        return [(part, read_voc_xml(own)) for part, own in _xml_splits(root, paths).items()]
    if found := list(read_yolo(root, images)) or list(read_box_tables(root, root)):
        return found
    raise PolytrainError(
        f"{root} holds no boxes. Export the labels there as COCO JSON, Pascal VOC XML or YOLO text."
    )


def _renamed(found: _Parts, remap: Mapping[str, str | None]) -> _Parts:
    for name in remap:
        require_choice(
            "class in data.remap", name, {own for _, annotations in found for own in annotations.classes}
        )

    def renamed(annotations: Annotations) -> Annotations:
        names = [remap.get(name, name) for name in annotations.classes]
        classes = [name for name in dict.fromkeys(names) if name is not None]
        table = np.array([-1 if name is None else classes.index(name) for name in names], np.int64)
        images = []
        for image in annotations.images:
            objects = image.objects._replace(labels=table[image.objects.labels])
            images.append(image._replace(objects=Objects(*(column[objects.labels >= 0] for column in objects))))
        return Annotations(images, classes)

    return [(part, renamed(annotations)) for part, annotations in found] if remap else found


def _is_coco(path: Path) -> bool:
    """By its name or a glance at its start, as folders hold other JSON too, which may be large."""
    if any(word in path.name.lower() for word in ("instances", "annotations", "coco")):
        return True
    with path.open("rb") as stream:
        start = stream.read(2**16).replace(b"\0", b"")
    return any(key in start for key in (b'"images"', b'"annotations"', b'"categories"'))


def _xml_splits(root: Path, paths: Sequence[Path]) -> dict[str | None, list[Path]]:
    lists = {path.stem: path for path in files.find_files(root, (".txt",)) if path.parent.name == "Main"}
    if "train" not in lists and "trainval" in lists:
        lists = {"train": lists["trainval"]} | {name: lists[name] for name in ("test",) if name in lists}
    if "train" in lists:
        index = files.FileIndex(root, (".xml",))
        names = ["train", *[name for name in ("val", "test") if name in lists][:1]]
        return {
            name: faults.each(partial(index.find, named_in=lists[name]), files.read_lines(lists[name]))
            for name in names
        }
    parts: dict[str | None, list[Path]] = {}
    for path in paths:
        parts.setdefault(splits.split_named_in(path.parent.relative_to(root)), []).append(path)
    return parts


def _category_ids(found: Sequence[Annotations]) -> dict[str, int]:
    """By class, with -1 where the format has none. Roboflow's unused category 0 names the project, and is left out."""
    ids: dict[str, int] = {}
    for images, classes, own in found:
        used = {label for image in images for label in image.objects.labels.tolist()}
        is_roboflows = any(".rf." in image.name for image in images[:1])
        for label, (name, key) in enumerate(zip(classes, own or [-1] * len(classes), strict=True)):
            if label in used or not (name in classes[label + 1 :] or (key == 0 and is_roboflows)):
                ids.setdefault(name, key)
    return ids


def _relabelled(annotations: Annotations, classes: Sequence[str]) -> Iterator[AnnotatedImage]:
    places = {name: label for label, name in enumerate(classes)}
    table = np.array([places.get(name, -1) for name in annotations.classes], np.int64)
    for image in annotations.images:
        labels = table[image.objects.labels]
        if (labels < 0).any():
            name = annotations.classes[image.objects.labels[labels.argmin()]]
            raise PolytrainError(
                f"{image.source} has the class {name!r}, which is not one of the run's ({listing(classes)}). Use "
                "data with the same classes, or for a new run set data.classes=null."
            )
        yield image._replace(objects=image.objects._replace(labels=labels))


def _warn_of_empty_boxes(images: Sequence[AnnotatedImage]) -> None:
    counts = [int((image.objects.boxes[:, 2:] <= 0).any(1).sum()) for image in images]
    if names := [image.name for image, count in zip(images, counts, strict=True) if count]:
        warn(f"Boxes of zero size are left out of training: {sum(counts)}, in {listing(names)}.")
