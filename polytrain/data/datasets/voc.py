"""Masks and tags in the layouts of Pascal VOC and SBD."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np

from polytrain.data.datasets.base import ImageReader
from polytrain.data.datasets.masked_images import ImagesWithMasks
from polytrain.data.formats.masks import MaskCoding
from polytrain.data.io.documents import class_name, read_class_names, read_lines, same_spelling
from polytrain.data.io.images import IMAGE_SUFFIXES, Colours
from polytrain.data.listing.context import SAME_CLASSES, DataContext, MissingFile, recipe_context
from polytrain.data.listing.file_index import FileIndex
from polytrain.data.listing.fingerprints import digest, file_digest
from polytrain.data.listing.folders import find_files, require_folder
from polytrain.data.listing.selection import warn_of_held_out
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing
from polytrain.storage.paths import Location

VOC_CLASSES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
_INSIDE = ("", "VOC2012", "VOCdevkit/VOC2012", "dataset", "benchmark_RELEASE/dataset")
# The folders of masks, images and lists in VOC and in SBD.
_LAYOUTS = ("SegmentationClass", "JPEGImages", "ImageSets/Segmentation"), ("cls", "img", "")
_MASK_SUFFIXES = (".png", ".mat", ".tif", ".tiff", ".bmp", ".gif")


def _find_folders(root: Location) -> list[Path]:
    """The data set's own, and those of its masks, its images and its lists."""
    for base, names in product((require_folder(root) / inside for inside in _INSIDE), _LAYOUTS):
        if (base / names[0]).is_dir():
            return [base, *(base / name for name in names)]
    raise PolytrainError(
        f"{root} holds no SegmentationClass folder. Lay the data out as Pascal VOC does: JPEGImages/, "
        "SegmentationClass/, and train.txt and val.txt in ImageSets/Segmentation/."
    )


class _VOCFolder:
    def __init__(self, root: Location, context: DataContext) -> None:
        self.root, masks, images, self.lists = _find_folders(root)
        self._context = context
        self.masks = self._by_name(masks, _MASK_SUFFIXES)
        self._files = {images: self._by_name(images, IMAGE_SUFFIXES), masks: self.masks}

    def _by_name(self, folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
        paths = find_files(folder, suffixes, self._context, with_copies=True)
        return {same_spelling(path.relative_to(folder).with_suffix("").as_posix()): path for path in paths}

    def names(self, split: str) -> list[str]:
        if not (path := self.lists / f"{split}.txt").is_file() or not (names := read_lines(path)):
            cause = "is empty" if path.is_file() else "does not exist"
            raise PolytrainError(f"{path} {cause}. Write the names of the {split} images in it, one a line.")
        return names

    def listed(self, split: str) -> list[tuple[Path, Path]]:
        """The pairs of another list, if it is there. Its faults are its own."""
        path = self.lists / f"{split}.txt"
        return self._context.lenient().read_all(self.pair, read_lines(path) if path.is_file() else ())

    def pair(self, name: str) -> tuple[Path, Path]:
        (images, masks), key = self._files.values(), name.replace("\\", "/")
        if key not in images and key.lower().endswith(IMAGE_SUFFIXES):
            key = key.rpartition(".")[0]
        for folder, found in self._files.items():
            if key not in found:
                raise MissingFile(
                    f"A list in {self.lists} names {name!r}, but {folder} has no such file. Add it, or take the line out."
                )
        return images[key], masks[key]


class VOCSegmentation(ImagesWithMasks):
    """Reads a segmentation set in the layout of Pascal VOC or SBD, as a sequence of `Sample`s with a `mask`.

    The attribute `classes` holds the names of the classes: the lines of `class_names.txt`, or else the argument
    `classes`, or else VOC's 21.

    Args:
        root: The folder that holds `JPEGImages/`, `SegmentationClass/` and `ImageSets/Segmentation/`, or the
            one that the archive was unpacked in.
        split: The name of a list of images, without `.txt`.
        classes: The names of the classes, in the order of their labels.
        ignore_index: The label of pixels that belong to no class.
        colours: The label of each `(red, green, blue)`, for colour masks.
        remap: Labels to change as masks are read, such as `{100: 1}`.
        sbd: The folder of SBD. Its images are added, except those in the `val` split of `root`.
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
        sbd: Location | None = None,
    ) -> None:
        super().__init__(context := recipe_context())
        voc, coding = _VOCFolder(root, context), MaskCoding(ignore_index, colours, remap or {})
        self.ignore_index, self.colours = ignore_index, colours
        masks = list(voc.masks.values())
        self.coding, self.classes = coding.resolve(voc.root, masks, classes, context, VOC_CLASSES)
        pairs = context.read_all(voc.pair, names := voc.names(split))
        context.usage.layout = "Pascal VOC"
        for name, used in {"test": voc.listed("test"), split: pairs}.items():
            context.usage.use("split", [voc.lists / f"{name}.txt"])
            context.usage.use("images", (image for image, _ in used))
            context.usage.use("masks", (mask for _, mask in used))
        if not context.keep_copies:
            rivals = {"train": ("val", "test"), "test": ("val",)}.get(split, ())
            held = {pair for name in rivals for pair in voc.listed(name)}
            warn_of_held_out([image for image, _ in sorted(held.intersection(pairs)) if split == "train"])
            pairs = [pair for pair in dict.fromkeys(pairs) if pair not in held]
        if sbd is not None:
            extra, taken = _VOCFolder(sbd, context), {*names, *voc.names("val")}
            added = dict.fromkeys(extra.names("train") + extra.names("val"))
            pairs += context.read_all(extra.pair, [name for name in added if name not in taken])
        self.paths, self.masks = [image for image, _ in pairs], [mask for _, mask in pairs]

    @staticmethod
    def has_lists(root: Location, splits: Sequence[str]) -> bool:
        """Returns whether `root` has this layout, with a list for at least one of `splits`."""
        with suppress(PolytrainError):
            return any((_find_folders(root)[-1] / f"{split}.txt").is_file() for split in splits)
        return False

    @staticmethod
    def has_masks(root: Location, split: str) -> bool:
        """Returns whether `root` lists `split`, and has a mask for any of its images. VOC withholds its test masks."""
        is_listed = VOCSegmentation.has_lists(root, [split])
        return is_listed and bool(_VOCFolder(root, recipe_context()).listed(split))


class TaggedImages(ImageReader):
    """Reads images in Pascal VOC's layout, as a sequence of `Sample`s whose `label` lists the classes in each.

    Class 0 is the background, and is never listed. The classes of an image come from the files
    `ImageSets/Main/CLASS_SPLIT.txt`, or from its mask if there are no such files. Otherwise only the method
    `mask` opens a mask. The attribute `classes` holds the names of the classes.

    Args:
        root: The folder that holds `JPEGImages/` and `ImageSets/`, or the one that the archive was unpacked in.
        split: The name of the split in the lists' file names.
        classes: The names of the classes, with the background first. By default they come from
            `class_names.txt` or the lists.
        from_masks: Whether to take each image's classes from its mask, even where there are lists.
        ignore_index: The label of pixels that belong to no class.
        sbd: The folder of SBD, whose images are added. All images' classes then come from their masks.
    """

    def __init__(
        self,
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        from_masks: bool = False,
        ignore_index: int = 255,
        sbd: Location | None = None,
    ) -> None:
        super().__init__(context := recipe_context())
        given, ending, self.ignore_index = require_folder(root), f"_{split}.txt", ignore_index
        root = next((path for path in (given / "VOC2012", given / "VOCdevkit/VOC2012") if path.is_dir()), given)
        found = find_files(root / "ImageSets/Main", (ending.lower(),), context)
        self._labels: dict[int, np.ndarray] = {}
        self._masks: list[Path | None]
        self._from_masks = from_masks or sbd is not None or not found
        if self._from_masks:
            masked = VOCSegmentation(root, split, classes=classes, ignore_index=ignore_index, sbd=sbd)
            self.classes, self._coding = masked.classes, masked.coding
            self.paths, self._masks = masked.paths, [*masked.masks]
            return
        lists = {class_name(path.name[: -len(ending)]): path for path in found}
        self.classes = _class_names(root / "class_names.txt", classes, ["background", *lists])
        tags, self._coding = _read_tags(lists, self.classes), MaskCoding(ignore_index)
        images = FileIndex(root / "JPEGImages", context)
        tagged = context.read_all(lambda name: (images.find(name, found[0]), tags[name]), tags)
        self.paths = [path for path, _ in tagged]
        self._labels = {index: np.array(labels, np.int64) for index, (_, labels) in enumerate(tagged)}
        mask_files = find_files(root / "SegmentationClass", context=context)
        masks = {same_spelling(path.stem): path for path in mask_files}
        self._masks = [masks.get(same_spelling(path.stem)) for path in self.paths]

        # The test split's files have a use too, and its faults are its own.
        tests = find_files(root / "ImageSets/Main", ("_test.txt",), context)
        read_all = context.lenient().read_all
        names = {line.rsplit(None, 1)[0] for lines in read_all(read_lines, tests) for line in lines}
        every = [*self.paths, *read_all(lambda name: images.find(name, tests[0]), names)]
        context.usage.layout = "Pascal VOC, with a list of images for each class"
        context.usage.use("labels", found + tests)
        context.usage.use("classes", [root / "class_names.txt"])
        context.usage.use("images", every)
        context.usage.use("masks, for scoring", (masks.get(same_spelling(path.stem)) for path in every))

    @staticmethod
    def has_split(root: Location, split: str) -> bool:
        """Returns whether `root` has labels for `split`."""
        lists = Path(root).expanduser().glob(f"**/ImageSets/Main/*_{split}.txt")
        # VOC withholds its test labels, and writes 0 for each.
        is_tagged = any(line.endswith("1") for path in lists for line in read_lines(path))
        return is_tagged or VOCSegmentation.has_masks(root, split)

    def __getitem__(self, index: int) -> Sample:
        return Sample(self.decode(self.paths[index]), self._tags(index))

    def check(self, index: int) -> np.ndarray:
        """Returns the classes of the image at `index` without decoding it. It raises if the file is no image."""
        self.image_size(index)
        return self._tags(index)

    def mask(self, index: int) -> np.ndarray | None:
        """Returns the true mask of the image at `index`, or None if it has none."""
        if (path := self._masks[index]) is None:
            return None
        return self._coding.read(path, self.paths[index], self.image_size(index), len(self.classes))

    def _label_digest(self, index: int) -> str | None:
        mask = self._masks[index] if self._from_masks else None
        return digest(self._labels[index].tobytes()) if mask is None else file_digest(mask, self._cache)

    def _tags(self, index: int) -> np.ndarray:
        if index not in self._labels:
            labels = np.setdiff1d(np.asarray(self.mask(index)), [0, self.ignore_index])
            self._labels[index] = labels.astype(np.int64)
        return self._labels[index]


def _read_tags(lists: dict[str, Path], classes: Sequence[str]) -> dict[str, list[int]]:
    """VOC's 0 marks a class that is there and hard to see."""
    if odd := sorted(lists.keys() ^ set(classes[1:])):
        raise PolytrainError(
            f"{odd[0]!r} is not both a class and a list in {min(lists.values()).parent}. Give each class but the first, "
            "which is the background, one list."
        )
    tags: dict[str, list[int]] = {}
    for label, name in enumerate(classes[1:], 1):
        for line in read_lines(path := lists[name]):
            *image, flag = line.rsplit(None, 1)
            if not image or flag not in ("1", "0", "-1"):
                raise PolytrainError(f"{path} has the line {line!r:.80}. Write an image's name, then 1 or -1.")
            tags.setdefault(image[0], []).extend([] if flag == "-1" else [label])
    return dict(sorted(tags.items()))


def _class_names(path: Path, expected: Sequence[str] | None, default: Sequence[str]) -> list[str]:
    names = read_class_names(path) if path.is_file() else list(expected or default)
    if expected and names != list(expected):
        found = f"{path} lists {listing(names)}"
        raise PolytrainError(f"{found}, but the run's classes are {listing(expected)}. {SAME_CLASSES}")
    return names
