"""Images and masks that are paired by their names, or by a CSV file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from polytrain.data import faults, files, splits, tables
from polytrain.data.masks import ImagesWithMasks, MaskCoding
from polytrain.data.pairing import pair_up
from polytrain.errors import PolytrainError
from polytrain.runs.places import Location

_Listed = list[tuple[Path, Path, str | None, str]]
"""An image, its mask, the split that the files give it, and its group."""
# What CVAT and labelme write beside the masks of classes.
_OTHER_PICTURES = ("segmentationobject", "segmentationclassvisualization")


class MaskedImages(ImagesWithMasks):
    """One split of image and mask folders, of masks named like `a_mask.png`, or of CSV lists.

    Masks hold indices, 0 and 255, or colours that a table explains. Where the files make no split, `val_share` is
    held out.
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
    ) -> None:
        folder = files.data_folder(root)
        found = _from_tables(Path(root).expanduser(), folder) or _from_names(folder)
        if not found:
            raise PolytrainError(
                f"{folder} holds no images with masks. Give each image a mask of the same name in masks/ beside images/, "
                "name masks like NAME_mask.png, or use Pascal VOC's JPEGImages/ and SegmentationClass/."
            )
        images, masks, parts, groups = zip(*found, strict=True)
        self.coding, self.classes = MaskCoding(ignore_index, colours, remap or {}).settled(
            folder, masks, classes
        )
        strata = (
            splits.rarest_labels(list(map(self._labels, masks))) if splits.is_made(parts) else [0] * len(masks)
        )
        chosen, self.is_split_made = splits.pick(parts, groups, strata, split, val_share)
        self.pairs = [(images[number], masks[number]) for number in chosen]

    def _labels(self, mask: Path) -> np.ndarray:
        try:
            return np.setdiff1d(self.coding.values(mask), [self.coding.ignore_index])
        except PolytrainError:
            return np.zeros(0, int)


def _from_tables(given: Path, root: Path) -> _Listed:
    if not (rows := tables.find_rows(given, ["image", "mask"])):
        return []
    index = files.FileIndex(root)

    def read(row: tables.Row) -> tuple[Path, Path, str | None, str]:
        image, mask = (index.find(row.text(column), row.file) for column in ("image", "mask"))
        if image == mask:
            raise row.fault(f"its image and its mask are both {image}; name their folders too")
        return image, mask, row.split(root), row.cells.get("group") or splits.source_of(row.text("image"))

    return faults.each(read, rows)


def _from_names(root: Path) -> _Listed:
    paths = [
        path for path in files.find_files(root) if not path.parent.name.lower().startswith(_OTHER_PICTURES)
    ]
    pairs = pair_up([path.relative_to(root).as_posix() for path in paths], root)
    parts = [splits.split_named_in(Path(pair.mask).parent) for pair in pairs]
    if not any(parts) and "train" in (lists := splits.lists_in(root)):
        listed = splits.listed(
            lists, {pair.name: number for number, pair in enumerate(pairs)}, splits.stem_of_line
        )
        pairs, parts = [pairs[number] for number, _ in listed], [part for _, part in listed]
    return [
        (root / pair.images[0], root / pair.mask, part, splits.source_of(pair.name))
        for pair, part in zip(pairs, parts, strict=True)
    ]
