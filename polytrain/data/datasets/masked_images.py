"""Images and masks that are paired by their names, or by a CSV file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from polytrain.data.formats import cityscapes
from polytrain.data.formats.masks import ImagesWithMasks, MaskCoding
from polytrain.data.formats.pairing import pair_up, split_of
from polytrain.data.io import files, tables
from polytrain.data.listing import account, choices, faults, splits
from polytrain.data.listing.context import DataContext
from polytrain.errors import PolytrainError
from polytrain.storage.paths import Location

_Listed = list[tuple[Path, Path, str | None, str, object]]
"""An image, its mask, the split that the files give it, its group, and what says so."""
# What CVAT and labelme write beside the masks of classes.
_OTHER_PICTURES = ("segmentationobject", "segmentationclassvisualization")


class NoMasks(PolytrainError):
    """A folder has no mask for any image."""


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
        colours: files.Colours | None = None,
        remap: Mapping[int, int] | None = None,
        val_share: float = 0.2,
        context: DataContext | None = None,
    ) -> None:
        folder = files.data_folder(root)
        found, values = _from_tables(Path(root).expanduser(), folder), None
        if not found:
            pictures = files.find_files(folder, with_predictions=True)
            found, values = _from_cityscapes(folder, pictures, ignore_index)
            found = found or _from_names(folder, pictures)
        if not found:
            raise NoMasks(
                f"{folder} holds no images with masks. Give each image a mask of the same name in masks/ beside images/, "
                "name masks like NAME_mask.png, or use Pascal VOC's JPEGImages/ and SegmentationClass/."
            )
        images, masks, parts, groups, sources = zip(*found, strict=True)
        account.use("images", images)
        account.use("masks", masks)
        coding = MaskCoding(ignore_index, colours, remap or {})
        if values is None:
            self.coding, self.classes = coding.settled(folder, masks, classes)
        else:
            changes = {value: coding.remap.get(label, label) for value, label in values.items()}
            self.coding = MaskCoding(ignore_index, None, changes or coding.remap)
            self.classes = list(classes or cityscapes.CLASSES.values())
        is_made = splits.is_made([part for part in parts if part != "test"])
        strata = splits.rarest_labels(list(map(self._labels, masks))) if is_made else [0] * len(masks)
        chosen, self.is_split_made = splits.pick(
            parts, groups, strata, split, val_share, splits.Mentions(images, sources, masks.__getitem__)
        )
        self.pairs = [(images[number], masks[number]) for number in chosen]
        self._groups = dict(zip(images, groups, strict=True))

    def _labels(self, mask: Path) -> np.ndarray:
        try:
            return np.setdiff1d(self.coding.values(mask), [self.coding.ignore_index])
        except PolytrainError:
            return np.zeros(0, int)


def _from_tables(given: Path, root: Path) -> _Listed:
    if not (rows := tables.find_rows(given, ["image", "mask"])):
        return []
    account.layout("a CSV file of images and masks")
    account.use("pairs", {row.file for row in rows})
    index = files.FileIndex(root, with_predictions=True)

    def read(row: tables.Row) -> tuple[Path, Path, str | None, str, object]:
        image, mask = (index.find(row.text(column), row.file) for column in ("image", "mask"))
        if image == mask:
            raise row.fault(f"its image and its mask are both {image}; name their folders too")
        return (
            image,
            mask,
            row.split(root),
            row.cells.get("group") or splits.source_of(row.text("image")),
            row.file,
        )

    return faults.each(read, rows)


def _from_cityscapes(
    root: Path, pictures: list[Path], ignore_index: int
) -> tuple[_Listed, dict[int, int] | None]:
    pairs, values = cityscapes.find_pairs(root, pictures, ignore_index)
    if not pairs:
        return [], None
    account.layout("Cityscapes")
    # The frames of one drive share the city and the number after it.
    return [
        (
            image,
            mask,
            splits.split_named_in(Path(*mask.relative_to(root).parts[-3:-1])),
            image.stem.rsplit("_", 2)[0],
            mask,
        )
        for image, mask in pairs
    ], values


def _from_names(root: Path, pictures: list[Path]) -> _Listed:
    paths = [path for path in pictures if not path.parent.name.lower().startswith(_OTHER_PICTURES)]
    pairs = pair_up([path.relative_to(root).as_posix() for path in paths], root)
    for pair in () if choices.current().keeps_repeats else pairs:
        if len(pair.images) > 1:
            raise PolytrainError(
                f"{root / pair.images[0]} and {root / pair.images[1]} share the mask {pair.mask}. Take one of them out."
            )
    account.layout("images and masks that are paired by their names")
    parts, sources = list(map(split_of, pairs)), [root / pair.mask for pair in pairs]
    if not any(parts) and "train" in (lists := splits.lists_in(root)):
        listed = splits.listed(
            lists, {pair.name: number for number, pair in enumerate(pairs)}, splits.stem_of_line
        )
        pairs, parts = [pairs[number] for number, _ in listed], [part for _, part in listed]
        sources = [lists[part] for _, part in listed]
    return [
        (root / pair.images[0], root / pair.mask, part, splits.source_of(pair.name), source)
        for pair, part, source in zip(pairs, parts, sources, strict=True)
    ]
