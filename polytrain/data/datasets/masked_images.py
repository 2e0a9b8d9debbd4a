"""Images and masks that are paired by their names, or by a CSV file."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from polytrain.data.datasets.base import ImageReader
from polytrain.data.formats import cityscapes, sample_tables
from polytrain.data.formats.masks import MaskCoding
from polytrain.data.formats.pairing import pair_up
from polytrain.data.io.images import Colours
from polytrain.data.io.tables import TableRow
from polytrain.data.listing import splits
from polytrain.data.listing.context import DataContext, recipe_context
from polytrain.data.listing.file_index import FileIndex
from polytrain.data.listing.fingerprints import file_digest
from polytrain.data.listing.folders import data_folder, find_files
from polytrain.data.listing.selection import Listed, rarest_labels, select
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError
from polytrain.storage.paths import Location

# What CVAT and labelme write beside the masks of classes.
_OTHER_PICTURES = ("segmentationobject", "segmentationclassvisualization")


class NoMasks(PolytrainError):
    """A folder has no mask for any image."""


class ImagesWithMasks(ImageReader):
    """What the readers of images with masks share."""

    coding: MaskCoding
    masks: list[Path]

    @property
    def pairs(self) -> tuple[tuple[Path, Path], ...]:
        """The files of each image and its mask."""
        return tuple(zip(self.paths, self.masks, strict=True))

    def __getitem__(self, index: int) -> Sample:
        return Sample(self.decode(self.paths[index]), mask=self.check(index))

    def check(self, index: int) -> np.ndarray:
        """Returns the mask at `index` without decoding its image. It raises if the two do not fit each other."""
        return self.coding.read(self.masks[index], self.paths[index], self.image_size(index), len(self.classes))

    def _label_digest(self, index: int) -> str | None:
        return file_digest(self.masks[index], self._cache)


class MaskedImages(ImagesWithMasks):
    """Reads images with their masks, as a sequence of `Sample`s with a `mask`.

    Images and masks are paired by their names in folders such as `images/` and `masks/`, by names such as
    `a.jpg` and `a_mask.png`, by a CSV file, or as Cityscapes and ADE20K do it. A mask holds class indices, only 0 and
    255, or colours. The attribute `classes` holds the names of the classes.

    Args:
        root: The folder, or a CSV file with the columns `image` and `mask`.
        split: `"train"`, `"val"` or `"test"`.
        classes: The names of the classes, in the order of their labels. By default they come from a legend in
            the folder, or are numbers.
        ignore_index: The label of pixels that belong to no class.
        colours: The label of each `(red, green, blue)`, for colour masks that have no legend.
        remap: Labels to change as masks are read, such as `{100: 1}`.
        val_share: The share of the images that is held out if the files make no split.
    """

    def __init__(
        self,
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        ignore_index: int = 255,
        colours: Colours | None = None,
        remap: Mapping[int, int] | None = None,
        val_share: float = 0.2,
    ) -> None:
        super().__init__(context := recipe_context())
        folder, city_values = data_folder(root), None
        if not (listed := _from_tables(Path(root).expanduser(), folder, context)):
            pictures = find_files(folder, context=context, with_predictions=True)
            listed, values = cityscapes.find_pairs(folder, pictures, ignore_index, context)
            listed, city_values = (listed, values) if listed else (_from_names(folder, pictures, context), None)
        if not listed:
            raise NoMasks(
                f"{folder} holds no images with masks. Give each image a mask of the same name in masks/ beside images/, "
                "name masks like NAME_mask.png, or use Pascal VOC's JPEGImages/ and SegmentationClass/."
            )
        self._groups = {sample.file: sample.group for sample in listed}
        context.usage.use("images", self._groups)
        context.usage.use("masks", masks := [sample.label for sample in listed])
        coding = MaskCoding(ignore_index, colours, remap or {})
        if city_values is None:
            self.coding, self.classes = coding.resolve(folder, masks, classes, context)
        else:
            changes = {value: coding.remap.get(label, label) for value, label in city_values.items()}
            self.coding = MaskCoding(ignore_index, None, changes or coding.remap)
            self.classes = list(classes or cityscapes.CLASSES.values())
        strata = partial(
            rarest_labels, (self.coding.labels_in(mask, context) - {ignore_index} for mask in masks)
        )
        chosen, self.is_split_made = select(listed, split, val_share, context, strata)
        self.paths, self.masks = [sample.file for sample in chosen], [sample.label for sample in chosen]


def _from_tables(given: Path, root: Path, context: DataContext) -> list[Listed[Path, Path]]:
    if not (rows := sample_tables.find_rows(given, ["image", "mask"], context)):
        return []
    context.usage.layout = "a CSV file of images and masks"
    context.usage.use("pairs", {row.file for row in rows})
    index = FileIndex(root, context, find_files(root, context=context, with_predictions=True, with_copies=True))

    def read(row: TableRow) -> Listed[Path, Path]:
        image, mask = (index.find(row.text(column), row.file) for column in ("image", "mask"))
        if image == mask:
            raise row.fault(f"its image and its mask are both {image}; name their folders too")
        return Listed(image, mask, sample_tables.split_of(row, root), sample_tables.group_of(row), row.file)

    return context.read_all(read, rows)


def _from_names(root: Path, pictures: list[Path], context: DataContext) -> list[Listed[Path, Path]]:
    paths = (path for path in pictures if not path.parent.name.lower().startswith(_OTHER_PICTURES))
    pairs, listed = pair_up([path.relative_to(root).as_posix() for path in paths], root, context), []
    for pair in pairs:
        (image, *others), mask = (root / name for name in pair.images), root / pair.mask
        if others:
            raise PolytrainError(f"{image} and {others[0]} share the mask {pair.mask}. Take one of them out.")
        listed.append(Listed(image, mask, pair.split, splits.source_of(pair.name), mask))
    context.usage.layout = "images and masks that are paired by their names"
    if any(sample.split for sample in listed) or "train" not in (lists := splits.lists_in(root)):
        return listed
    known = {pair.name: number for number, pair in enumerate(pairs)}
    lines = splits.look_up_lines(lists, known, splits.stem_of_line, context)
    return [listed[at]._replace(split=split, source=source) for at, split, source in lines]
