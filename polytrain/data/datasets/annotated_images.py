"""What the readers of images with annotated objects share: the classes, the split and the images' files."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from polytrain.data.datasets.base import ImageReader
from polytrain.data.formats.annotation_files import find_annotations
from polytrain.data.formats.annotations import AnnotatedImage, Annotations, Objects
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.file_index import FileIndex
from polytrain.data.listing.fingerprints import digest
from polytrain.data.listing.folders import data_folder, require_folder
from polytrain.data.listing.selection import Listed, does_test_validate, rarest_labels, select
from polytrain.data.listing.splits import source_of
from polytrain.errors import PolytrainError, require_choice
from polytrain.storage.paths import Location


class AnnotatedFolder:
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
        for sample in (sample for sample in chosen if sample.file in faults):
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
