"""Turns what a mask's file holds into labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from polytrain.data import files
from polytrain.data.legends import find_legend
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing
from polytrain.labels import describe_classes, find_bad_label, remapped

_WHITE = 255
_MOST_NUMBERED_CLASSES = 255


@dataclass(frozen=True)
class MaskCoding:
    """A colour is looked up in `colours`, and then a value in `remap`."""

    ignore_index: int = 255
    colours: files.Colours | None = None
    remap: Mapping[int, int] = field(default_factory=dict)

    def values(self, path: Path) -> np.ndarray:
        mask = files.read_mask(path, self.colours)
        if path.suffix.lower() in (".jpg", ".jpeg"):
            if ((mask > 64) & (mask < 192)).mean() > 0.1 or 0 < mask.max() < 192:
                raise PolytrainError(
                    f"{path} is a JPEG file, whose rounding changes labels. Save masks as PNG."
                )
            mask = (mask > 127).astype(np.uint8) * _WHITE
        return remapped(mask, self.remap)

    def read(self, path: Path, image: Path, classes: int) -> np.ndarray:
        mask, size = self.values(path), files.image_size(image)
        if mask.shape != size:
            raise PolytrainError(
                f"{path} is {mask.shape[1]}x{mask.shape[0]} pixels, but its image {image} is {size[1]}x{size[0]}. "
                "Save the mask at the image's size."
            )
        if (label := find_bad_label(mask, classes, self.ignore_index)) is not None:
            raise PolytrainError(
                f"{path} holds the label {label}, but there are {describe_classes(classes, self.ignore_index)}.\n"
                f"Add the class to class_names.txt, or set data.ignore_index={label}."
            )
        return mask

    def settled(
        self,
        root: Path,
        masks: Sequence[Path],
        expected: Sequence[str] | None,
        default: Sequence[str] | None = None,
    ) -> tuple["MaskCoding", list[str]]:
        """This coding with what the folder's legend and its masks add, and the classes. `masks` are of all splits."""
        coding, classes = self, expected
        legend = find_legend(root, self.ignore_index)
        # A run that was trained on the default classes, or on classes of its own, heeds only class_names.txt.
        is_overruled = (
            legend
            and legend.file.name != "class_names.txt"
            and default
            and expected not in (None, legend.classes)
        )
        if legend is not None and not (is_overruled and not self.remap):
            values = {value: self.remap.get(label, label) for value, label in (legend.values or {}).items()}
            changes = {value: label for value, label in {**self.remap, **values}.items() if value != label}
            coding = replace(self, colours=self.colours or legend.colours, remap=changes)
            if expected is not None and legend.classes != list(expected) and not self.remap:
                raise PolytrainError(
                    f"{legend.file} lists {listing(legend.classes)}, but the run's classes are {listing(expected)}. Use "
                    "data with the same classes, or for a new run set data.classes=null."
                )
            classes = expected or legend.classes
        if not coding.remap and coding._is_black_and_white(masks):
            if classes is not None and len(classes) != 2:
                raise PolytrainError(
                    f"The masks in {root} hold only 0 and 255, and there are {len(classes)} classes. Say what 255 is, "
                    "such as data.remap={255: 1}."
                )
            return replace(coding, remap={_WHITE: 1}), list(classes or ("background", "foreground"))
        return coding, list(classes or default or coding._numbered(masks))

    def _labels_in(self, masks: Sequence[Path]) -> Iterator[set[int]]:
        for path in masks:
            try:
                yield set(np.unique(self.values(path)).tolist())
            except PolytrainError:
                continue  # reported, or skipped, when it is read as a sample

    def _is_black_and_white(self, masks: Sequence[Path]) -> bool:
        seen: set[int] = set()
        for labels in self._labels_in(masks if self.colours is None else ()):
            if not (seen := seen | labels) <= {0, _WHITE}:
                return False
        return len(seen) == 2

    def _numbered(self, masks: Sequence[Path]) -> list[str]:
        labels = sorted(set().union(*self._labels_in(masks)) - {self.ignore_index, 0}) or [1]
        if labels[-1] >= min(_MOST_NUMBERED_CLASSES, 32 + 2 * len(labels)):
            remap = {value: label for label, value in enumerate(labels[:4], 1)}
            raise PolytrainError(
                f"The masks in {masks[0].parent} hold the values {listing(map(str, labels), 8)}, which are too far apart "
                f"for classes. Number them, as with data.remap={remap}, or list the classes in class_names.txt."
            )
        return ["background", *map(str, range(1, labels[-1] + 1))]


class ImagesWithMasks:
    pairs: list[tuple[Path, Path]]
    coding: MaskCoding
    classes: list[str]

    @property
    def paths(self) -> list[Path]:
        return [image for image, _ in self.pairs]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Sample:
        return Sample(files.read_image(self.pairs[index][0]), mask=self.check(index))

    def check(self, index: int) -> np.ndarray:
        """Raise for a pair that does not fit, and give its labels, without decoding the image."""
        image, mask = self.pairs[index]
        return self.coding.read(mask, image, len(self.classes))
