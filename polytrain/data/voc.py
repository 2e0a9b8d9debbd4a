"""Segmentation data in the layouts of Pascal VOC and SBD."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from polytrain.data import files
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing
from polytrain.labels import describe_classes, find_bad_label

VOC_CLASSES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip

Location = str | os.PathLike[str]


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


class VOCSegmentation:
    """Images and masks of one split of a Pascal VOC or SBD folder.

    Classes are the lines of `class_names.txt`, else `classes`, else VOC's 21. With `sbd`, that folder's images join
    in, except those in this folder's `val` split. `colours` maps the colours of RGB masks to labels.
    """

    def __init__(
        self,
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        ignore_index: int = 255,
        colours: files.Colours | None = None,
        sbd: Location | None = None,
    ) -> None:
        layout = _Layout(root)
        self.ignore_index, self.colours = ignore_index, colours
        self.classes = class_names(layout.root / "class_names.txt", classes)
        names = layout.names(split)
        self.pairs = [layout.pair(name) for name in names]
        if sbd is not None:
            extra, taken = _Layout(sbd), {*names, *layout.names("val")}
            added = dict.fromkeys(extra.names("train") + extra.names("val"))
            self.pairs += [extra.pair(name) for name in added if name not in taken]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Sample:
        return Sample(files.read_image(self.pairs[index][0]), mask=self._mask(index))

    def check(self, index: int) -> np.ndarray:
        """Raise for a pair that does not fit, and give its labels, without decoding the image."""
        return self._mask(index)

    def _mask(self, index: int) -> np.ndarray:
        image, mask = self.pairs[index]
        return read_checked_mask(mask, image, self.colours, len(self.classes), self.ignore_index)


def read_checked_mask(
    path: Path, image: Path, colours: files.Colours | None, classes: int, ignore_index: int
) -> np.ndarray:
    mask, size = files.read_mask(path, colours), files.image_size(image)
    if mask.shape != size:
        raise PolytrainError(
            f"{path} is {mask.shape[1]}x{mask.shape[0]} pixels, but its image {image} is {size[1]}x{size[0]}. "
            "Save the mask at the image's size."
        )
    if (label := find_bad_label(mask, classes, ignore_index)) is not None:
        raise PolytrainError(
            f"{path} holds the label {label}, but there are {describe_classes(classes, ignore_index)}.\n"
            f"Add the class to class_names.txt, or set data.ignore_index={label}."
        )
    return mask


def class_names(path: Path, expected: Sequence[str] | None, default: Sequence[str] = VOC_CLASSES) -> list[str]:
    if not path.is_file():
        return list(expected or default)
    names = files.read_class_names(path)
    if expected is not None and names != list(expected):
        raise PolytrainError(
            f"{path} lists {listing(names)}, but the run's classes are {listing(expected)}. Use data with the same "
            "classes, or for a new run set data.classes=null."
        )
    return names
