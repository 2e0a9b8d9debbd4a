"""Segmentation data in the layouts of Pascal VOC and SBD."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from polytrain.data.datasets.masked_images import ImagesWithMasks
from polytrain.data.formats.masks import MaskCoding
from polytrain.data.io.documents import read_lines, same_spelling
from polytrain.data.io.images import IMAGE_SUFFIXES, Colours
from polytrain.data.listing.context import DataContext, MissingFile, recipe_context
from polytrain.data.listing.folders import find_files, require_folder
from polytrain.data.listing.selection import warn_of_held_out
from polytrain.errors import PolytrainError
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
        for folder in (folder for folder, found in self._files.items() if key not in found):
            raise MissingFile(
                f"A list in {self.lists} names {name!r}, but {folder} has no such file. Add the file, or take the line out."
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
        self._set_pairs(pairs)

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
