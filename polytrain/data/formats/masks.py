"""Turns what a mask's file holds into labels."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from polytrain.data.formats.legends import ADE20K, Legend, find_legend, shifted_classes
from polytrain.data.io.images import JPEG_SUFFIXES, Colours, read_mask
from polytrain.data.listing.context import SAME_CLASSES, DataContext
from polytrain.data.listing.fingerprints import digest
from polytrain.errors import PolytrainError, listing
from polytrain.utils.labels import describe_classes, find_bad_label, remapped

_WHITE = 255
_MOST_SHOWN_VALUES = 8
_MOST_NUMBERED_CLASSES = 255


@dataclass(frozen=True)
class MaskCoding:
    """A colour is looked up in `colours`, and then a value in `remap`."""

    ignore_index: int = 255
    colours: Colours | None = None
    remap: Mapping[int, int] = field(default_factory=dict)

    def values(self, path: Path) -> np.ndarray:
        mask = read_mask(path, self.colours)
        if path.suffix.lower() in JPEG_SUFFIXES:
            if ((mask > 64) & (mask < 192)).mean() > 0.1 or 0 < mask.max() < 192:
                raise PolytrainError(
                    f"{path} is a JPEG file, whose rounding changes labels. Export the masks again, as PNG."
                )
            mask = (mask > 127).astype(np.uint8) * _WHITE
        return remapped(mask, self.remap)

    def read(self, path: Path, image: Path, size: tuple[int, int], classes: int) -> np.ndarray:
        mask = self.values(path)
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

    def resolve(
        self,
        root: Path,
        masks: Sequence[Path],
        classes: Sequence[str] | None,
        context: DataContext,
        default: Sequence[str] | None = None,
    ) -> tuple["MaskCoding", list[str]]:
        """This coding with what the folder's legend and its masks add, and the classes. `masks` are of all splits."""
        coding = self
        if legend := self._legend(root, classes, bool(default), context):
            values = {value: self.remap.get(label, label) for value, label in (legend.values or {}).items()}
            changes = {value: label for value, label in {**self.remap, **values}.items() if value != label}
            coding = replace(self, colours=self.colours or legend.colours, remap=changes)
            classes = classes or legend.classes
        if not coding.remap and not coding.colours and coding._is_black_and_white(masks, context):
            if classes is not None and len(classes) != 2:
                raise PolytrainError(
                    f"The masks in {root} hold only 0 and 255, and there are {len(classes)} classes. Say what 255 is, "
                    "such as data.remap={255: 1}."
                )
            return replace(coding, remap={_WHITE: 1}), list(classes or ("background", "foreground"))
        found = list(classes or default or coding._numbered(masks, context))
        if not (coding.remap or self.remap or coding.colours) and coding.ignore_index == _WHITE:
            coding._require_one_coding(masks, context)
        return coding, found

    def labels_in(self, path: Path, context: DataContext) -> set[int]:
        """Nothing, for a faulty file. That is reported, or skipped, when it is read as a sample."""

        def read() -> bytes:
            mask = self.values(path).ravel()
            found = np.flatnonzero(np.bincount(mask)) if mask.dtype == np.uint8 else np.unique(mask)
            return found.astype("<i4").tobytes()

        with suppress(PolytrainError):
            return set(np.frombuffer(context.cache.get(digest(repr(self)), path, read), "<i4").tolist())
        return set()

    def _legend(
        self, root: Path, classes: Sequence[str] | None, may_overrule: bool, context: DataContext
    ) -> Legend | None:
        """The folder's, unless the given classes overrule it. Nothing overrules `class_names.txt`."""
        legend = find_legend(root, self.ignore_index, context)
        # ADE20K's legend ignores the value 0, of which these classes make the background.
        if legend is None or (legend.file.name == ADE20K and classes and classes[0] == "background"):
            return None
        context.usage.use("classes", [legend.file])
        if classes is None or list(classes) == legend.classes or self.remap:
            return legend
        if not may_overrule or legend.file.name == "class_names.txt":
            found = f"{legend.file} lists {listing(legend.classes)}"
            raise PolytrainError(f"{found}, but the run's classes are {listing(classes)}. {SAME_CLASSES}")
        if moved := shifted_classes(classes, legend.classes):
            raise PolytrainError(
                f"{legend.file} gives {listing(moved)} other labels than data.classes does. Leave data.classes out or, "
                "if it is right, write it to class_names.txt."
            )
        return None

    def _require_one_coding(self, masks: Sequence[Path], context: DataContext) -> None:
        """Where 255 marks pixels to ignore, some mask has it beside an object."""
        examples: dict[str, Path] = {}
        for path in masks:
            objects = (labels := self.labels_in(path, context)) - {0, _WHITE}
            if objects and _WHITE in labels:
                return
            examples.setdefault("numbered" if objects else "white" if labels == {0, _WHITE} else "blank", path)
        if (white := examples.get("white")) and (numbered := examples.get("numbered")):
            raise PolytrainError(
                f"{white} holds only 0 and 255, while masks such as {numbered} number their objects from 1. If 255 marks "
                "objects too, set 'data.remap={255: 1}'. If it marks pixels to ignore, set 'data.remap={255: 255}'."
            )

    def _is_black_and_white(self, masks: Sequence[Path], context: DataContext) -> bool:
        seen: set[int] = set()
        for path in masks:
            if not (seen := seen | self.labels_in(path, context)) <= {0, _WHITE}:
                return False
        return len(seen) == 2

    def _numbered(self, masks: Sequence[Path], context: DataContext) -> list[str]:
        values = sorted({label for path in masks for label in self.labels_in(path, context)} - {0})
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
