"""Images with the classes that each holds, in Pascal VOC's layout."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from polytrain.data import files
from polytrain.data.masks import MaskCoding
from polytrain.data.samples import Sample
from polytrain.data.voc import VOCSegmentation
from polytrain.errors import PolytrainError, listing
from polytrain.runs.places import Location


class TaggedImages:
    """A sample's label is the classes in its image, of which class 0, the background, is never one.

    They come from `ImageSets/Main/CLASS_SPLIT.txt`, or with `from_masks` or without such lists from the masks.
    Otherwise a mask is opened only by `mask`.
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
        given = files.require_folder(root)
        root = next((path for path in (given / "VOC2012", given / "VOCdevkit/VOC2012") if path.is_dir()), given)
        ending, self.ignore_index = f"_{split}.txt", ignore_index
        found = files.find_files(root / "ImageSets/Main", (ending.lower(),))
        lists = {files.same_spelling(path.name[: -len(ending)]): path for path in found}
        self._labels: dict[int, np.ndarray] = {}
        self._masks: list[Path | None]
        if from_masks or sbd is not None or not lists:
            masked = VOCSegmentation(root, split, classes=classes, ignore_index=ignore_index, sbd=sbd)
            self.classes, self._coding = masked.classes, masked.coding
            self.paths, self._masks = [image for image, _ in masked.pairs], [mask for _, mask in masked.pairs]
            return
        self.classes = _class_names(root / "class_names.txt", classes, ["background", *lists])
        tags, self._coding = _read_tags(lists, self.classes), MaskCoding(ignore_index)
        images = files.FileIndex(root / "JPEGImages")
        masks = {files.same_spelling(path.stem): path for path in files.find_files(root / "SegmentationClass")}
        self.paths = [images.find(name, found[0]) for name in tags]
        self._masks = [masks.get(files.same_spelling(path.stem)) for path in self.paths]
        self._labels = {index: np.array(own, np.int64) for index, own in enumerate(tags.values())}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        return Sample(files.read_image(self.paths[index]), self._tags(index))

    def check(self, index: int) -> np.ndarray:
        files.image_size(self.paths[index])
        return self._tags(index)

    def mask(self, index: int) -> np.ndarray | None:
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
            f"{path} lists {listing(names)}, but the run's classes are {listing(expected)}. Use data with the same "
            "classes, or for a new run set data.classes=null."
        )
    return names
