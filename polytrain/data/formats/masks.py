"""Turns what a mask's file holds into labels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from polytrain.data.formats.legends import ADE20K, find_legend, shifted_classes
from polytrain.data.io import files
from polytrain.data.listing import account, choices, faults, index
from polytrain.data.listing.fingerprints import Fingerprint, file_digest
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing, warn
from polytrain.utils.labels import describe_classes, find_bad_label, remapped

_WHITE = 255
_HAS_OBJECTS, _HAS_WHITE = 1, 2
_MOST_SHOWN_VALUES = 8
_MOST_NUMBERED_CLASSES = 255


@dataclass(frozen=True)
class MaskCoding:
    """A colour is looked up in `colours`, and then a value in `remap`."""

    ignore_index: int = 255
    colours: files.Colours | None = None
    remap: Mapping[int, int] = field(default_factory=dict)

    def values(self, path: Path) -> np.ndarray:
        mask = files.read_mask(path, self.colours)
        if path.suffix.lower() in files.JPEG_SUFFIXES:
            if ((mask > 64) & (mask < 192)).mean() > 0.1 or 0 < mask.max() < 192:
                raise PolytrainError(
                    f"{path} is a JPEG file, whose rounding changes labels. Export the masks again, as PNG."
                )
            mask = (mask > 127).astype(np.uint8) * _WHITE
        return remapped(mask, self.remap)

    def read(self, path: Path, image: Path, classes: int) -> np.ndarray:
        mask, size = self.values(path), files.image_size(image)
        if mask.shape != size:
            raise PolytrainError(
                f"{path} is {mask.shape[1]}x{mask.shape[0]} pixels, but its image {image} is {size[1]}x{size[0]}. "
                "Save the mask at the image's size, without smoothing."
            )
        if (label := find_bad_label(mask, classes, self.ignore_index)) is not None:
            raise PolytrainError(
                f"{path} holds the label {label}, but there are {describe_classes(classes, self.ignore_index)}. "
                f"Add the class to class_names.txt or, if it marks unlabelled pixels, set data.ignore_index={label}."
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
        # Version 0.1.0 did not read ADE20K's legend, and numbered its classes.
        if legend and legend.file.name == ADE20K and expected and expected[0] == "background":
            legend = None
        account.use("classes", [legend.file] if legend else [])
        # A run that was trained on the default classes, or on classes of its own, heeds only class_names.txt.
        is_overruled = (
            legend
            and legend.file.name != "class_names.txt"
            and default
            and expected not in (None, legend.classes)
        )
        if legend is not None and is_overruled and not self.remap:
            if moved := shifted_classes(expected or (), legend.classes):
                cause = f"{legend.file} gives {listing(moved)} other labels than data.classes does"
                if not choices.current().keeps_repeats:
                    raise PolytrainError(
                        f"{cause}. Leave data.classes out or, if it is right, write it to class_names.txt."
                    )
                warn(f"{cause}, and is not used.")
        elif legend is not None:
            values = {value: self.remap.get(label, label) for value, label in (legend.values or {}).items()}
            changes = {value: label for value, label in {**self.remap, **values}.items() if value != label}
            coding = replace(self, colours=self.colours or legend.colours, remap=changes)
            if expected is not None and legend.classes != list(expected) and not self.remap:
                raise PolytrainError(
                    f"{legend.file} lists {listing(legend.classes)}, but the run's classes are {listing(expected)}. "
                    + faults.SAME_CLASSES
                )
            classes = expected or legend.classes
        if not coding.remap and coding._is_black_and_white(masks):
            if classes is not None and len(classes) != 2:
                raise PolytrainError(
                    f"The masks in {root} hold only 0 and 255, and there are {len(classes)} classes. Say what 255 is, "
                    "such as data.remap={255: 1}."
                )
            return replace(coding, remap={_WHITE: 1}), list(classes or ("background", "foreground"))
        found = list(classes or default or coding._numbered(masks))
        if not (coding.remap or self.remap or coding.colours) and coding.ignore_index == _WHITE:
            coding._require_one_coding(masks)
        return coding, found

    def _require_one_coding(self, masks: Sequence[Path]) -> None:
        """Where 255 marks pixels to ignore, some mask has it beside an object."""
        examples: dict[int, Path] = {}
        for path in masks:
            examples.setdefault(index.remembered("marks", 1, path, partial(self._marks, path))[0], path)
            if _HAS_OBJECTS | _HAS_WHITE in examples:
                return
        if {_HAS_OBJECTS, _HAS_WHITE} <= examples.keys():
            raise PolytrainError(
                f"{examples[_HAS_WHITE]} holds only 0 and 255, while masks such as {examples[_HAS_OBJECTS]} number their "
                "objects from 1. If 255 marks objects too, set 'data.remap={255: 1}'. If it marks pixels to ignore, set "
                "'data.remap={255: 255}'."
            )

    def _marks(self, path: Path) -> bytes:
        with suppress(PolytrainError):  # reported, or skipped, when it is read as a sample
            is_white = (mask := self.values(path)) == _WHITE
            # A mask of nothing but 255 is an image that was not labelled.
            if not is_white.all():
                return bytes([_HAS_OBJECTS * bool(mask[~is_white].any()) + _HAS_WHITE * bool(is_white.any())])
        return b"\0"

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
        values = sorted(set().union(*self._labels_in(masks)) - {0})
        labels = [value for value in values if value != self.ignore_index] or [1]
        if labels[-1] >= min(_MOST_NUMBERED_CLASSES, 32 + 2 * len(labels)):
            # Among grey levels, white is one more class.
            remap = {value: label for label, value in enumerate(values[:_MOST_SHOWN_VALUES], 1)}
            raise PolytrainError(
                f"The masks in {masks[0].parent} hold the values {listing(map(str, values), _MOST_SHOWN_VALUES)}, "
                "which are too far apart for classes. If each is a class, number them all, as with "
                f"data.remap={remap}, or list the classes in class_names.txt. Export smoothed masks again."
            )
        return ["background", *map(str, range(1, labels[-1] + 1))]


class ImagesWithMasks(files.ImageReader):
    """What the readers of images with masks share."""

    pairs: list[tuple[Path, Path]]
    coding: MaskCoding
    classes: list[str]
    _groups: Mapping[Path, str] = {}

    @property
    def paths(self) -> list[Path]:
        """The file of each image."""
        return [image for image, _ in self.pairs]

    def image_file(self, index: int) -> Path:
        """Returns the file of the image at `index`."""
        return self.pairs[index][0]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Sample:
        return Sample(self._read_image(self.pairs[index][0]), mask=self.check(index))

    def check(self, index: int) -> np.ndarray:
        """Returns the mask at `index` without decoding its image. It raises if the two do not fit each other."""
        image, mask = self.pairs[index]
        return self.coding.read(mask, image, len(self.classes))

    def fingerprint(self, index: int) -> Fingerprint:
        """Returns digests of the sample at `index`, by which a run knows it after its files were renamed."""
        image, mask = self.pairs[index]
        return Fingerprint(file_digest(image), file_digest(mask), self._groups.get(image))
