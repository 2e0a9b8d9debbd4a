"""Images with the classes that each holds, in Pascal VOC's layout."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from polytrain.data.datasets.voc import VOCSegmentation
from polytrain.data.formats.masks import MaskCoding
from polytrain.data.io import files
from polytrain.data.listing import account, faults
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import Fingerprint, digest, file_digest
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing
from polytrain.storage.paths import Location


class TaggedImages(files.ImageReader):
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
        context: DataContext | None = None,
    ) -> None:
        given = files.require_folder(root)
        root = next((path for path in (given / "VOC2012", given / "VOCdevkit/VOC2012") if path.is_dir()), given)
        ending, self.ignore_index = f"_{split}.txt", ignore_index
        found = files.find_files(root / "ImageSets/Main", (ending.lower(),))
        lists = {files.class_name(path.name[: -len(ending)]): path for path in found}
        self._labels: dict[int, np.ndarray] = {}
        self._masks: list[Path | None]
        self._from_masks = from_masks or sbd is not None or not lists
        if self._from_masks:
            masked = VOCSegmentation(root, split, classes=classes, ignore_index=ignore_index, sbd=sbd)
            self.classes, self._coding = masked.classes, masked.coding
            self.paths, self._masks = [image for image, _ in masked.pairs], [mask for _, mask in masked.pairs]
            return
        self.classes = _class_names(root / "class_names.txt", classes, ["background", *lists])
        tags, self._coding = _read_tags(lists, self.classes), MaskCoding(ignore_index)
        images = files.FileIndex(root / "JPEGImages")
        masks = {files.same_spelling(path.stem): path for path in files.find_files(root / "SegmentationClass")}
        tagged = faults.each(lambda name: (images.find(name, found[0]), tags[name]), tags)
        self.paths = [path for path, _ in tagged]
        self._masks = [masks.get(files.same_spelling(path.stem)) for path in self.paths]
        account.layout("Pascal VOC, with a list of images for each class")
        account.use("labels", found)
        account.use("classes", [root / "class_names.txt"])
        tests = files.find_files(root / "ImageSets/Main", ("_test.txt",))
        with faults.collecting([]):  # the test split's faults are its own
            names = {line.rsplit(None, 1)[0] for own in faults.each(files.read_lines, tests) for line in own}
            every = [*self.paths, *faults.each(lambda name: images.find(name, tests[0]), names)]
        account.use("labels", tests)
        account.use("images", every)
        account.use(
            "masks, for scoring", filter(None, (masks.get(files.same_spelling(own.stem)) for own in every))
        )
        self._labels = {index: np.array(own, np.int64) for index, (_, own) in enumerate(tagged)}

    @staticmethod
    def has_split(root: Location, split: str) -> bool:
        """Returns whether `root` has labels for `split`."""
        lists = Path(root).expanduser().glob(f"**/ImageSets/Main/*_{split}.txt")
        # VOC withholds its test labels, and writes 0 for each.
        is_tagged = any(line.endswith("1") for path in lists for line in files.read_lines(path))
        return is_tagged or VOCSegmentation.has_masks(root, split)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        return Sample(self._read_image(self.paths[index]), self._tags(index))

    def check(self, index: int) -> np.ndarray:
        """Returns the classes of the image at `index` without decoding it. It raises if the file is no image."""
        files.image_size(self.paths[index])
        return self._tags(index)

    def fingerprint(self, index: int) -> Fingerprint:
        """Returns digests of the sample at `index`, by which a run knows it after its files were renamed."""
        mask = self._masks[index] if self._from_masks else None
        label = digest(self._labels[index].tobytes()) if mask is None else file_digest(mask)
        return Fingerprint(file_digest(self.paths[index]), label)

    def mask(self, index: int) -> np.ndarray | None:
        """Returns the true mask of the image at `index`, or None if it has none."""
        if (path := self._masks[index]) is None:
            return None
        return self._coding.read(path, self.paths[index], len(self.classes))

    def _tags(self, index: int) -> np.ndarray:
        if index not in self._labels:
            self._labels[index] = np.setdiff1d(np.asarray(self.mask(index)), [0, self.ignore_index]).astype(
                np.int64
            )
        return self._labels[index]


def _read_tags(lists: dict[str, Path], classes: Sequence[str]) -> dict[str, list[int]]:
    """VOC's 0 marks a class that is there and hard to see."""
    if odd := sorted(lists.keys() ^ set(classes[1:])):
        folder = next(iter(lists.values())).parent
        raise PolytrainError(
            f"{odd[0]!r} is not both a class and a list in {folder}. Give each class but the first, which is the "
            "background, one list."
        )
    tags: dict[str, list[int]] = {}
    for label, name in enumerate(classes[1:], 1):
        for line in files.read_lines(lists[name]):
            *image, flag = line.rsplit(None, 1)
            if not image or flag not in ("1", "0", "-1"):
                raise PolytrainError(
                    f"{lists[name]} has the line {line!r:.80}. Write an image's name, then 1 or -1."
                )
            tags.setdefault(image[0], []).extend([] if flag == "-1" else [label])
    return dict(sorted(tags.items()))


def _class_names(path: Path, expected: Sequence[str] | None, default: Sequence[str]) -> list[str]:
    if not path.is_file():
        return list(expected or default)
    names = files.read_class_names(path)
    if expected is not None and names != list(expected):
        raise PolytrainError(
            f"{path} lists {listing(names)}, but the run's classes are {listing(expected)}. {faults.SAME_CLASSES}"
        )
    return names
