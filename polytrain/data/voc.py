"""Segmentation data in the layouts of Pascal VOC and SBD."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from polytrain.data import faults, files
from polytrain.data.masks import ImagesWithMasks, MaskCoding
from polytrain.errors import PolytrainError
from polytrain.runs.places import Location

VOC_CLASSES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip


class _Layout:
    def __init__(self, root: Location) -> None:
        root = files.require_folder(root)
        for inside in ("", "VOC2012", "VOCdevkit/VOC2012", "dataset", "benchmark_RELEASE/dataset"):
            self.root = base = root / inside
            if (base / "SegmentationClass").is_dir():
                images, masks, self.lists = (
                    base / "JPEGImages",
                    base / "SegmentationClass",
                    base / "ImageSets/Segmentation",
                )
                break
            if (base / "cls").is_dir():
                images, masks, self.lists = base / "img", base / "cls", base
                break
        else:
            raise PolytrainError(
                f"{root} holds no SegmentationClass folder. Lay the data out as Pascal VOC does: JPEGImages/, "
                "SegmentationClass/, and train.txt and val.txt in ImageSets/Segmentation/."
            )
        self._images = images, _by_name(images, files.IMAGE_SUFFIXES)
        self._masks = masks, _by_name(masks, (".png", ".mat", ".tif", ".tiff", ".bmp", ".gif"))

    def masks(self) -> list[Path]:
        return list(self._masks[1].values())

    def names(self, split: str) -> list[str]:
        path = self.lists / f"{split}.txt"
        if not path.is_file():
            raise PolytrainError(
                f"{path} does not exist. Write the names of the {split} images in it, one a line."
            )
        if not (names := files.read_lines(path)):
            raise PolytrainError(f"{path} is empty. Write the names of the {split} images in it, one a line.")
        return names

    def pair(self, name: str) -> tuple[Path, Path]:
        key = name.replace("\\", "/")
        if key not in self._images[1] and key.lower().endswith(files.IMAGE_SUFFIXES):
            key = key.rpartition(".")[0]
        for folder, found in (self._images, self._masks):
            if key not in found:
                raise PolytrainError(
                    f"A list in {self.lists} names {name!r}, but {folder} has no such file. Add the file, or take "
                    "the line out."
                )
        return self._images[1][key], self._masks[1][key]


def _by_name(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    paths = files.find_files(folder, suffixes)
    return {files.same_spelling(path.relative_to(folder).with_suffix("").as_posix()): path for path in paths}


class VOCSegmentation(ImagesWithMasks):
    """Images and masks of one split of a Pascal VOC or SBD folder.

    Classes are the lines of `class_names.txt`, else `classes`, else VOC's 21. With `sbd`, that folder's images join
    in, except those in this folder's `val` split. `colours` maps the colours of RGB masks to labels, and `remap`
    labels to others.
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
        sbd: Location | None = None,
    ) -> None:
        layout = _Layout(root)
        self.ignore_index, self.colours = ignore_index, colours
        coding = MaskCoding(ignore_index, colours, remap or {})
        self.coding, self.classes = coding.settled(layout.root, layout.masks(), classes, VOC_CLASSES)
        names = layout.names(split)
        self.pairs = faults.each(layout.pair, names)
        if sbd is not None:
            extra, taken = _Layout(sbd), {*names, *layout.names("val")}
            added = dict.fromkeys(extra.names("train") + extra.names("val"))
            self.pairs += faults.each(extra.pair, [name for name in added if name not in taken])

    @staticmethod
    def has_lists(root: Location, splits: Sequence[str]) -> bool:
        try:
            lists = _Layout(root).lists
        except PolytrainError:
            return False
        return any((lists / f"{split}.txt").is_file() for split in splits)
