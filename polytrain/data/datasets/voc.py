"""Segmentation data in the layouts of Pascal VOC and SBD."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from polytrain.data.formats.masks import ImagesWithMasks, MaskCoding
from polytrain.data.io import files
from polytrain.data.listing import account, choices, faults, splits
from polytrain.data.listing.context import DataContext
from polytrain.errors import PolytrainError
from polytrain.storage.paths import Location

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

    def listed(self, split: str) -> list[tuple[Path, Path]]:
        """The pairs of another list, if it is there. Its faults are its own."""
        if not (path := self.lists / f"{split}.txt").is_file():
            return []
        with faults.collecting([]):
            return faults.each(self.pair, files.read_lines(path))

    def account_for(self, split: str, pairs: list[tuple[Path, Path]]) -> None:
        account.layout("Pascal VOC")
        for name, own in {"test": self.listed("test"), split: pairs}.items():
            account.use("split", [self.lists / f"{name}.txt"])
            account.use("images", (image for image, _ in own))
            account.use("masks", (mask for _, mask in own))

    def once_each(self, split: str, pairs: list[tuple[Path, Path]]) -> list[tuple[Path, Path]]:
        rivals = {"train": ("val", "test"), "test": ("val",)}.get(split, ())
        taken = {pair for name in rivals for pair in self.listed(name)}
        if split == "train":
            splits.warn_of_held_out([image for image, _ in sorted(taken.intersection(pairs))])
        return [pair for pair in dict.fromkeys(pairs) if pair not in taken]

    def pair(self, name: str) -> tuple[Path, Path]:
        key = name.replace("\\", "/")
        if key not in self._images[1] and key.lower().endswith(files.IMAGE_SUFFIXES):
            key = key.rpartition(".")[0]
        for folder, found in (self._images, self._masks):
            if key not in found:
                raise faults.MissingFile(
                    f"A list in {self.lists} names {name!r}, but {folder} has no such file. Add the file, or take "
                    "the line out."
                )
        return self._images[1][key], self._masks[1][key]


def _by_name(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    paths = files.find_files(folder, suffixes, with_copies=True)
    return {files.same_spelling(path.relative_to(folder).with_suffix("").as_posix()): path for path in paths}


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
        colours: files.Colours | None = None,
        remap: Mapping[int, int] | None = None,
        sbd: Location | None = None,
        context: DataContext | None = None,
    ) -> None:
        layout = _Layout(root)
        self.ignore_index, self.colours = ignore_index, colours
        coding = MaskCoding(ignore_index, colours, remap or {})
        self.coding, self.classes = coding.settled(layout.root, layout.masks(), classes, VOC_CLASSES)
        names = layout.names(split)
        self.pairs = faults.each(layout.pair, names)
        layout.account_for(split, self.pairs)
        if not choices.current().keeps_repeats:
            self.pairs = layout.once_each(split, self.pairs)
        if sbd is not None:
            extra, taken = _Layout(sbd), {*names, *layout.names("val")}
            added = dict.fromkeys(extra.names("train") + extra.names("val"))
            self.pairs += faults.each(extra.pair, [name for name in added if name not in taken])

    @staticmethod
    def has_lists(root: Location, splits: Sequence[str]) -> bool:
        """Returns whether `root` has this layout, with a list for at least one of `splits`."""
        try:
            lists = _Layout(root).lists
        except PolytrainError:
            return False
        return any((lists / f"{split}.txt").is_file() for split in splits)

    @staticmethod
    def has_masks(root: Location, split: str) -> bool:
        """Returns whether `root` lists `split`, and has a mask for any of its images. VOC withholds its test masks."""
        return VOCSegmentation.has_lists(root, [split]) and bool(_Layout(root).listed(split))
